"""Uncompressed tar shards: WeNet's and WebDataset's, which hold their text, and NeMo's, with a manifest."""

import functools
import json
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Container
from pathlib import Path
from tarfile import TarFile, TarInfo
from typing import Any

from harken.audio.remote_cache import open_file
from harken.audio.source import Source
from harken.audio.urls import location_of
from harken.data.formats.fields import listed, other_names, roles_of
from harken.data.formats.jsonl import first_object, read_objects
from harken.data.formats.records import ALREADY_CUT, RecordReader
from harken.data.listing import Listing, is_audio, is_hidden, stem_of, suffix_of
from harken.data.paths import PathResolver, is_file
from harken.data.reading import File, Reading, Rows
from harken.data.utterance import BadRow, shown
from harken.errors import HarkenError
from harken.textfiles import MAX_LINE_CHARACTERS, decoding, one_line, read_lines

_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_FIELDS = ("meta", "metadata", "info", "label")
_ROLES = ("text", "speaker", "language", "prompt", "split")
_SHARD_NUMBER = re.compile(r"(\d+)\.tar$", re.IGNORECASE)
_SEGMENT_NUMBER = re.compile(r"-sub\d+$")
"""What NeMo adds to the name of a member that has several rows."""


def read(file: File, reading: Reading) -> Rows | None:
    is_tar = file.magic[257:263] in (b"ustar\0", b"ustar ") or suffix_of(file.path.name) == ".tar"
    return _read_shard(file.path, reading) if is_tar else None


def read_list(file: File, reading: Reading) -> Rows | None:
    is_list = file.top and file.top[0][1].strip().lower().endswith((".tar", ".tar.gz", ".tgz"))
    return _read_shards(file.path, reading) if is_list else None


def _read_shards(path: Path, reading: Reading) -> Rows:
    entries = {number: line.strip() for number, line in read_lines(path)}
    resolver = PathResolver(path, reading)
    resolver.choose_base(entries.values())
    for number, written in entries.items():
        try:
            if not is_file(shard := location_of(resolver.resolve(written))):
                raise BadRow("", f"the shard {shard} does not exist. Mend the path, or use --remap OLD=NEW.")
        except BadRow as fault:  # Not a problem with one row: nobody knows how many the shard held.
            raise HarkenError(f"{path}:{number}: {fault}") from None
        reading.depends_on.append(Path(shard))
        yield from _read_shard(shard, reading)


def _read_shard(path: Path | str, reading: Reading) -> Rows:
    """A row's line is its member's number."""
    members = _members(path)
    stems = {stem_of(member.name) for member in members.values() if is_audio(member.name)}
    labels = defaultdict(list)
    for member in sorted(members.values(), key=_is_text):  # Text comes last, and so wins over JSON.
        if _is_text(member) or suffix_of(member.name) == ".json":
            labels[_label_key(member.name, stems)].append(member)
    if reading.need_text and stems and not labels:
        raise HarkenError(
            f"{path} holds audio but no transcripts. Pack a .txt beside each clip, or if this is one of "
            "NeMo's tarred sets, name its tarred_audio_manifest.json."
        )
    keys = {stem: _audio_key(stem, stems, labels) for stem in stems}
    unpaired = {label for key in labels.keys() - keys.values() for label in labels[key]}
    if unused := sorted(member.name for member in unpaired if not _is_text(member)):
        reading.note(f"{path}: JSON with no audio is not used: {listed(unused)}.")

    reader = RecordReader(path, reading)
    with open_file(path) as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for number, member in members.items():
            key = keys.get(stem_of(member.name), stem_of(member.name))
            id = key.removeprefix("./")
            try:
                if is_audio(member.name):
                    record = {"id": id} | _fields(tar, labels.get(key, []), reading)
                    if reading.need_text and "text" not in record:
                        raise BadRow("missing_text", f"{shown(id)} has no transcript. Pack a .txt beside it.")
                    yield reader(record, number, _source(path, member))
                elif member in unpaired and _is_text(member):
                    raise BadRow("missing_audio", f"{shown(member.name)} has no audio. Pack it again.")
            except BadRow as fault:
                yield fault.at(path, number, id)


def _is_text(member: TarInfo) -> bool:
    return suffix_of(member.name) in (".txt", ".text", ".transcript", ".transcription")


def _label_key(name: str, stems: set[str]) -> str:
    """WeNet's key is all but the suffix, dots too. WebDataset's may have a field after it: `u.text.txt`."""
    key, _, field = (stem := stem_of(name)).rpartition(".")
    is_field = field in _FIELDS or "text" in roles_of((field,)) or is_audio(stem)
    return key if key and is_field and stem not in stems else stem


def _audio_key(stem: str, stems: set[str], labels: Container[str]) -> str:
    key = stem_of(stem)
    return key if stem not in labels and key in labels and key not in stems else stem


def _fields(tar: TarFile, labels: list[TarInfo], reading: Reading) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for member in labels:
        if not member.isreg() or member.size > MAX_LINE_CHARACTERS:
            raise BadRow("bad_row", f"{shown(member.name)} must be a plain file under 16 MiB. Pack it again.")
        try:
            text = one_line(decoding(tar.extractfile(member)))
            fields = {"text": text} if _is_text(member) else dict(json.loads(text))
            roles = roles_of(tuple(fields))
        except (ValueError, TypeError, RecursionError):
            fault = f"{shown(member.name)} is not text, or not one JSON object. Pack it again."
            raise BadRow("bad_json", fault) from None
        record |= {name: fields[name] for name in other_names(tuple(fields)) if name not in roles.values()}
        record |= {role: fields[roles[role]] for role in _ROLES if role in roles}
        if "offset" in roles:
            reading.note(f"In a shard, '{roles['offset']}' {ALREADY_CUT}")
    return record


def read_nemo(file: File, reading: Reading) -> Rows | None:
    """A manifest whose rows name a member and its `shard_id`. The oldest name only the member."""
    path, first = file.path, first_object(file.path)
    name = roles_of(tuple(first)).get("audio")
    if not name or not ("shard_id" in first or "tarred" in path.name.lower()):
        return None
    if os.path.exists(path.parent / str(first[name])):  # noqa: PTH110 (never raises)
        return None  # The set has been unpacked.
    # The manifests of single shards lie in a folder beside the shards.
    for listing in map(Listing.of, path.parents[:2]):
        reading.depends_on.append(listing.path)
        numbers = {listing.path / name: _SHARD_NUMBER.search(name) for name in listing.files}
        if shards := {shard: int(number[1]) for shard, number in numbers.items() if number}:
            return _nemo_rows(path, shards, reading)
    if "shard_id" in first and "/" not in str(first[name]):
        reading.note(f"{path} may be a NeMo tarred set's manifest. If so, put it beside its audio_0.tar.")
    return None


def _nemo_rows(path: Path, shards: dict[Path, int], reading: Reading) -> Rows:
    @functools.cache
    def clips(shard_id: str) -> dict[str, Source]:
        """By name and by stem, since NeMo changes the suffix of a clip that it encodes anew."""
        chosen = [shard for shard, number in shards.items() if shard_id in ("None", str(number))]
        reading.depends_on += chosen
        members = ((shard, it) for shard in chosen for it in _members(shard).values() if it.isreg())
        named = {member.name.removeprefix("./"): _source(shard, member) for shard, member in members}
        return {stem_of(name): clip for name, clip in named.items()} | named

    reader = RecordReader(path, reading)
    for line, record in read_objects(path):
        if isinstance(record, BadRow):
            yield record.at(path, line)
            continue
        roles, shard_id = roles_of(tuple(record)), str(record.get("shard_id")).removesuffix(".0")
        name, found = str(record.get(roles.get("audio", ""))), clips(shard_id)
        stem = stem_of(name)
        if clip := found.get(name) or found.get(stem) or found.get(_SEGMENT_NUMBER.sub("", stem)):
            id = f"{name}@{record['offset']}" if record.get("offset") else name
            yield reader(record if "id" in roles else record | {"id": id}, line, clip)
        else:
            where = "the shards" if shard_id == "None" else f"audio_{shard_id}.tar"
            fault = f"{shown(name)} is not in {where} of {next(iter(shards)).parent}"
            yield BadRow("missing_audio", f"{fault}. Restore it, or mend the row.").at(path, line, name)


def _members(path: Path | str) -> dict[int, TarInfo]:
    """The files of a shard, by their numbers."""
    with open_file(path) as file:
        if file.read(8).startswith(_COMPRESSED):
            raise HarkenError(
                f"{path} is compressed, so its clips cannot be read by offset. "
                "Decompress it to a plain .tar, or unpack it and name the folder."
            )
        try:
            file.seek(0)
            with tarfile.open(fileobj=file, mode="r:") as tar:
                members = list(enumerate(tar, 1))
            # tarfile takes a missing or spoilt header for the end, which a whole archive marks with zeros.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")
        except (tarfile.TarError, UnicodeDecodeError) as error:
            raise HarkenError(f"{path} is a damaged tar archive ({error}). Copy it again.") from None
    return {at: it for at, it in members if not (it.isdir() or is_hidden(it.name.rpartition("/")[2]))}


def _source(path: Path | str, member: TarInfo) -> Source:
    if not member.isreg() or member.issparse():
        raise BadRow("bad_row", f"{shown(member.name)} is not a plain file. Pack it with tar -h.")
    return Source(location_of(path), "bytes", f"{member.offset_data}:{member.size}")
