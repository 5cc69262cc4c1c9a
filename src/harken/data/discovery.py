"""Finds the corpus that a file, a folder or a pattern stands for, and never guesses among several."""

import glob
import logging
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from harken.audio.urls import location_of, unmirrored, url_of
from harken.console import progress_bar
from harken.data.formats import is_manifest_name, may_be_manifest, read_file
from harken.data.formats.kaldi import read_kaldi
from harken.data.formats.lhotse import has_better_view
from harken.data.formats.sidecar import has_transcripts, read_tree
from harken.data.formats.timed import SUFFIXES as TIMED_SUFFIXES
from harken.data.formats.timed import is_timed_text, lists_recordings, read_matches, texts_in
from harken.data.listing import Listing, composed, is_audio, stem_of, suffix_of, walk
from harken.data.mirror import locate, naming_urls, with_urls
from harken.data.reading import Reading, ReadOptions, Rows
from harken.data.selection import select_rows
from harken.data.utterance import Utterance, examples
from harken.errors import HarkenError, StoreError, suggest

log = logging.getLogger(__name__)

_DEFAULTS = ReadOptions()
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# Hugging Face's and LJSpeech's manifest, and the one of Common Voice's many that holds the checked clips.
_MAIN_MANIFESTS = ("metadata", "validated")
_SHARD_NUMBER = re.compile(r"(\d{4,}.*|\d+)(?=\.(parquet|arrow|tar)$)", re.IGNORECASE)
_TEXT_SUFFIXES = (".txt", ".lab", ".phn", ".wrd", ".json", ".md", *TIMED_SUFFIXES)
# Any JSON file has rows without audio, but only a manifest has these problems.
_OF_A_REAL_ROW = ("command_not_allowed", "remote_audio", "unsupported_audio", "bad_encoding", "bad_number")


def read(
    path: Path, options: ReadOptions = _DEFAULTS, *, need_text: bool = True, warn: bool = True
) -> Reading:
    """Start on a file, a folder, or a pattern with `*`, here or at a URL. No audio is decoded.

    A fault of one row becomes a `Problem` among the rows. A fault of the whole input raises `HarkenError`:
    here if it shows at the start, and otherwise when the rows reach it. With `warn`, notes are logged.
    """
    path, reading = locate(path), Reading(options, need_text, warn)
    with naming_urls():
        rows = with_urls(_read_path(path, reading)) if url_of(path) else _read_path(path, reading)
    if options.where or options.limit:
        rows = select_rows(rows, reading, location_of(path))
    if (first := next(rows, None)) is None:
        raise HarkenError(f"{location_of(path)} holds no rows. Give a corpus with at least one utterance.")
    reading.rows = chain([first], rows)
    return reading


def splits(path: Path) -> dict[str, Path]:
    """The parts of a folder that holds more than one of train, dev and test; otherwise empty.

    A key is "train", "dev" or "test", or the part's own name where the folder has several of that kind.
    A split of several shards is a pattern, which `read` takes but which does not itself exist.
    """
    top = locate(path)
    with progress_bar(f"Looking through {location_of(path)}", None), naming_urls():
        listing = _descend(top)[-1]
        parts = {} if _is_kaldi(listing) else _splits(listing, _manifests_in(listing) or _stm_splits(listing))
    return {name: Path(location_of(part)) for name, part in parts.items()}


def split_of(name: str) -> str | None:
    """The last such word counts: Kaldi's `train_dev` is a dev set."""
    words = reversed(re.split(r"[^a-z]+", name.lower()))
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def is_corpus(path: Path) -> bool:
    """False for an audio file, a path that does not exist, and a folder of audio, even with subtitles."""
    path = locate(path)
    if path.is_file():
        return is_manifest_name(path.name) or _lists_utterances(path)
    if not path.is_dir():
        return any(map(is_corpus, _matches_of(path)))
    listing = _descend(path)[-1]
    return bool(_has_manifest(listing) or any(map(has_transcripts, walk(path))) or _splits(listing, []))


def audio_files(folder: Path) -> list[Path]:
    """The recordings in `folder` and below it, in a fixed order. Any other files are named in a warning."""
    listings = list(walk(folder))
    if others := _passed_over(listings):
        log.warning(unmirrored(others))
    return [listing.path / name for listing in listings for name in listing.files if is_audio(name)]


def recordings_at(place: Path) -> list[str]:
    """Those that a URL or a pattern names, or that lie in the URL's folder."""
    path = locate(place)
    return list(map(location_of, audio_files(path) if path.is_dir() else _matches_of(path)))


def _passed_over(listings: list[Listing]) -> str | None:
    """Text is plainly no recording, and lies beside most."""
    files = ((listing.path, name) for listing in listings for name in listing.files if not is_audio(name))
    others = [folder / name for folder, name in files if suffix_of(name) not in _TEXT_SUFFIXES]
    if not others:
        return None
    kinds = examples(iter({suffix_of(path.name): str(path) for path in others}.values()), 5)
    return (
        f"Files that are not named as audio or video are passed over: {len(others):,}, such as {kinds}. "
        "To read one, give its path, or list it in a manifest."
    )


def _read_path(path: Path, reading: Reading) -> Rows:
    if path.is_dir():
        return _read_folder(path, reading)
    return read_file(path, reading) if path.exists() else _read_pattern(path, reading)


def _matches_of(pattern: Path) -> list[Path]:
    """Only `*` is special, since brackets and question marks turn up in the names of real folders."""
    matches = glob.glob(glob.escape(str(pattern)).replace("[*]", "*"))  # noqa: PTH207
    return [Path(match) for match in sorted(matches) if Path(match).exists()]


def _read_pattern(pattern: Path, reading: Reading) -> Rows:
    if "*" not in str(pattern):
        beside = Listing.of(pattern.parent)
        nearest = suggest(pattern.name, beside.files + beside.folders)
        remedy = nearest if nearest.startswith("Did") else "Give the path of a corpus."
        raise HarkenError(f"{pattern} does not exist. {remedy}")
    if not (matches := _matches_of(pattern)):
        raise HarkenError(f"Nothing matches {pattern}. Mend the pattern.")
    top = next(folder for folder in pattern.parents if "*" not in str(folder))
    reading.depends_on += {top, *matches, *(match.parent for match in matches)}
    if all(is_timed_text(match.name) for match in matches):
        yield from read_matches(top, matches, reading)
        return

    # An id need only be unique within its folder, so one that recurs in another gains that folder's name.
    homes: dict[str, Path] = {}
    for match in matches:
        home = match if match.is_dir() else match.parent
        for row in _read_path(match, reading):
            if home != top and isinstance(row, Utterance) and homes.setdefault(row.id, home) != home:
                row = replace(row, id=f"{home.relative_to(top).as_posix()}/{row.id}")
            yield row


def _read_folder(folder: Path, reading: Reading) -> Rows:
    *wrappers, listing = _descend(folder)
    reading.depends_on += [step.path for step in (*wrappers, listing)]
    manifests = [] if _is_kaldi(listing) else _manifests_in(listing)
    sets = manifests or (_stm_splits(listing) if reading.need_text else [])
    if not _is_kaldi(listing) and (parts := _splits(listing, sets)):
        raise _ambiguous(f"{folder} holds several splits, which must not be mixed", parts.values())
    if manifests:
        return _read_path(_main_manifest(listing, manifests, reading), reading)
    if "wav.scp" in listing.files:
        return read_kaldi(listing.path, reading)

    listings = list(walk(listing.path))
    has_audio = any(below.audio_by_stem for below in listings)
    has_text = any(map(has_transcripts, listings)) or (has_audio and texts_in(listings))
    if not has_text and (reading.need_text or not has_audio):
        raise _no_corpus(folder, [*wrappers, *listings], has_audio)
    _refuse_mixed_splits(listing.path, listings, reading.need_text)
    if others := _passed_over(listings):
        reading.note(others)
    return read_tree(listing.path, listings, reading)


def _descend(folder: Path) -> list[Listing]:
    """Down through folders that only wrap another, as an unpacked archive often does."""
    way = [Listing.of(folder)]
    while len((last := way[-1]).folders) == 1 and not last.audio_by_stem and not _has_manifest(last):
        way.append(Listing.of(last.path / last.folders[0]))
    return way


def _is_kaldi(listing: Listing) -> bool:
    return "wav.scp" in listing.files and "text" in listing.files


def _has_manifest(listing: Listing) -> bool:
    return "wav.scp" in listing.files or bool(_manifests_in(listing))


def _candidates_in(listing: Listing) -> list[Path]:
    """The files that may be manifests, going by their names. A set of shards is one path with a `*`."""
    names = [
        name
        for name in filter(may_be_manifest, listing.files)
        if not _is_about_one_clip(name, listing)
        and not (name.startswith("cache-") and name.endswith(".arrow"))  # What `datasets` made of the rows.
    ]
    sphinx = Listing.of(listing.path / "etc").files
    names += [f"etc/{name}" for name in sphinx if suffix_of(name) == ".transcription"]
    sets: dict[str, list[str]] = {}
    for name in names:
        sets.setdefault(_SHARD_NUMBER.sub("*", name), []).append(name)
    return [
        listing.path / (f"{os.path.commonprefix(group)}*{Path(group[0]).suffix}" if group[1:] else group[0])  # noqa: RUF071
        for group in sets.values()
    ]


def _is_about_one_clip(name: str, listing: Listing) -> bool:
    """As `talk.json` is, or a downloader's `talk.info.json`."""
    stem = composed(stem_of(name).removesuffix(".info"))
    return name.lower().endswith(".json") and stem in listing.audio_by_stem


def _manifests_in(listing: Listing) -> list[Path]:
    # A file that is named for a split counts even if it is broken, or its sibling would stand in for it.
    return [
        path
        for path in _candidates_in(listing)
        if not has_better_view(path) and (split_of(path.name) or "*" in path.name or _lists_utterances(path))
    ]


def _lists_utterances(path: Path, *, need_text: bool = False) -> bool:
    try:
        rows = islice(read_file(path, Reading(need_text=need_text)), 200)
        return any(isinstance(row, Utterance) or row.reason in _OF_A_REAL_ROW for row in rows)
    except StoreError:
        raise
    except (HarkenError, OSError):
        return False


def _has_text(path: Path) -> bool:
    return _lists_utterances(next(iter(_matches_of(path)), path), need_text=True)


def _splits(listing: Listing, manifests: list[Path]) -> dict[str, Path]:
    named = {path: split for path in manifests if (split := split_of(path.name))}
    listed = set(named.values())
    for name in listing.folders:
        if (split := split_of(name)) and split not in listed and _holds_text(listing.path / name):
            named[listing.path / name] = split
    kinds = list(named.values())
    if len(set(kinds)) < 2:
        return {}
    ordered = sorted(named.items(), key=lambda item: ("train", "dev", "test").index(item[1]))
    return {split if kinds.count(split) == 1 else path.name: path for path, split in ordered}


def _stm_splits(listing: Listing) -> list[Path]:
    return [path for path in texts_in([listing]) if split_of(path.name) and lists_recordings(path)]


def _holds_text(folder: Path) -> bool:
    return is_corpus(folder) or bool(texts_in(walk(folder)))


def _main_manifest(listing: Listing, manifests: list[Path], reading: Reading) -> Path:
    main = [path for path in manifests if path.name.partition(".")[0].lower() in _MAIN_MANIFESTS]
    if len(main) == 1 and not any(split_of(path.name) for path in manifests):
        manifests = main
    if len(manifests) > 1:  # NeMo's shards and Common Voice's reports list audio too, but no transcripts.
        manifests = [path for path in manifests if split_of(path.name) or _has_text(path)] or manifests
    if len(manifests) > 1:
        raise _ambiguous(f"{listing.path} holds several manifests", manifests)
    (manifest,) = manifests
    if not split_of(manifest.name) and len({split_of(name) for name in listing.folders} - {None}) > 1:
        raise HarkenError(
            f"{listing.path} has folders for several splits, and {manifest.name} may list them all. "
            f"Give each split a manifest, or to read every row, name {manifest} itself."
        )
    reading.note(f"The rows of {listing.path} come from {manifest.relative_to(listing.path)}.")
    return manifest


def _refuse_mixed_splits(top: Path, listings: list[Listing], need_text: bool) -> None:
    named = {path: split_of(path.name) for listing in listings if need_text for path in _stm_splits(listing)}
    for below in (listing.path.relative_to(top) for listing in listings if listing.audio_by_stem):
        if step := next((step for step in [*reversed(below.parents), below] if split_of(step.name)), None):
            named[top / step] = split_of(step.name)
    if len(set(named.values())) > 1:
        raise _ambiguous(f"{top} holds several splits, which must not be mixed", named)


def _no_corpus(folder: Path, listings: list[Listing], has_audio: bool) -> HarkenError:
    if deeper := [below.path for below in listings if _has_manifest(below)]:
        return _ambiguous(f"{folder} is not a corpus itself, but there are manifests below it", deeper)
    candidate = next((path for listing in listings for path in _candidates_in(listing)), None)
    cause = f" {candidate} is not read as a manifest; name it to see why." if candidate else ""
    if has_audio:
        return HarkenError(
            f"{folder} holds audio but no transcripts. Put a .txt or subtitles of the same name beside each "
            f"audio file, or add a metadata.csv with the columns file_name and text.{cause}"
        )
    return HarkenError(f"{folder} holds no audio and no manifest; docs/formats.md lists the formats.{cause}")


def _ambiguous(cause: str, paths: Iterable[Path]) -> HarkenError:
    choices = [f"  {shlex.quote(str(path))}" for path in paths]
    if len(choices) > 12:
        choices[10:] = [f"  and {len(choices) - 10:,} more"]
    return HarkenError("\n".join([f"{cause}. Name one of these:", *choices]))
