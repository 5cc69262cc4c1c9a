"""Uncompressed tar shards, as WeNet and WebDataset write them. A row's line is its member's number."""

import json
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from harken.audio.source import Source
from harken.data.formats import limits
from harken.data.formats.columns import roles_of
from harken.data.formats.lines import decode_transcript, read_lines
from harken.data.formats.listing import is_audio, is_hidden, stem_of
from harken.data.formats.paths import Base
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.records import RecordReader
from harken.data.formats.values import BadRow, shown
from harken.errors import HarkenError

_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_LABEL_SUFFIXES = (".json", ".txt")


def read_shard_list(path: Path, reading: Reading) -> Rows:
    entries = [(number, line.strip()) for number, line in read_lines(path)]
    base = Base(path, reading)
    base.settle(written for _, written in entries)
    for number, written in entries:
        try:
            shard = Path(base.resolve(written))
        except BadRow as fault:
            raise HarkenError(f"{path}:{number}: {fault}") from None
        if not shard.is_file():  # Not a problem with one row: nobody knows how many it held.
            raise HarkenError(
                f"{path}:{number}: the shard {shard} does not exist. Mend the path, or use --remap OLD=NEW."
            )
        reading.depends_on.append(shard)
        yield from read_shard(shard, reading)


def read_shard(path: Path, reading: Reading) -> Rows:
    with path.open("rb") as file:
        if file.read(8).startswith(_COMPRESSED):
            raise HarkenError(
                f"{path} is compressed, so its clips cannot be read by offset. "
                "Decompress it to a plain .tar, or unpack it and name the folder."
            )
    try:
        with tarfile.open(path, "r:") as tar:
            yield from _rows(tar, path, reading)
    except tarfile.TarError as error:
        raise HarkenError(f"{path} is a damaged tar archive ({error}). Copy it again.") from None


def _rows(tar: tarfile.TarFile, path: Path, reading: Reading) -> Rows:
    members = list(_index(tar, path))
    labels = {member.name: member for _, member in members if member.name.endswith(_LABEL_SUFFIXES)}
    with_audio = {stem_of(member.name) for _, member in members if is_audio(member.name)}
    reader = RecordReader(path, reading)

    for number, member in members:
        key = stem_of(member.name).removeprefix("./")
        try:
            if is_audio(member.name):
                if not member.isreg() or member.issparse():
                    raise BadRow("bad_row", f"{shown(member.name)} is not a plain file. Pack it with tar -h.")
                found = (labels.get(stem_of(member.name) + suffix) for suffix in _LABEL_SUFFIXES)
                record = _record(tar, key, [label for label in found if label], reading)
                yield reader(
                    record, number, Source(str(path), "bytes", f"{member.offset_data}:{member.size}")
                )
            elif member.name.endswith(".txt") and stem_of(member.name) not in with_audio:
                raise BadRow(
                    "missing_audio", f"{shown(member.name)} has no audio of its name. Pack it again."
                )
        except BadRow as fault:
            yield fault.at(path, number, key)


def _index(tar: tarfile.TarFile, path: Path) -> Iterator[tuple[int, tarfile.TarInfo]]:
    for number, member in enumerate(tar, 1):
        if not member.isdir() and not is_hidden(PurePosixPath(member.name).name):
            yield number, member
    # tarfile takes a missing or spoilt header for the end, which a whole archive marks with zeros.
    with path.open("rb") as file:
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")


def _record(
    tar: tarfile.TarFile, key: str, labels: list[tarfile.TarInfo], reading: Reading
) -> dict[str, Any]:
    record: dict[str, Any] = {"id": key}
    for member in labels:
        content = tar.extractfile(member) if member.isreg() else None
        if content is None or member.size > limits.LINE_CHARACTERS:
            raise BadRow(
                "bad_row", f"{shown(member.name)} must be a plain file of at most 16 MiB. Pack it again."
            )
        text = decode_transcript(content.read(), member.name)
        record |= {"text": text} if member.name.endswith(".txt") else _metadata(text, member.name)
    if reading.need_text and "text" not in record:
        raise BadRow("missing_text", f"The shard has no transcript for {shown(key)}. Pack a .txt beside it.")
    return record


def _metadata(text: str, name: str) -> dict[str, Any]:
    """Times are left out: in a shard they tell where the clip came from, which is already cut."""
    try:
        fields = dict(json.loads(text))
        roles = roles_of(tuple(fields))
    except (ValueError, TypeError, RecursionError):
        raise BadRow("bad_json", f"{shown(name)} is not one JSON object. Pack it again.") from None
    return {role: fields[roles[role]] for role in ("text", "speaker", "language") if role in roles}
