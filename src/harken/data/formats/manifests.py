"""Which files of a folder list utterances, and the split that a name stands for."""

import os
import re
from itertools import islice
from pathlib import Path

from harken.data.formats.lhotse import twin_of
from harken.data.formats.listing import Listing, stem_of
from harken.data.formats.reading import Reading
from harken.data.formats.recognise import read_file, suffix_of
from harken.data.utterance import Utterance
from harken.errors import HarkenError

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD_SUFFIXES = (".parquet", ".tar")
_SUFFIXES = (
    ".jsonl",
    ".json",
    ".ndjson",
    ".csv",
    ".tsv",
    ".xlsx",
    ".list",
    ".transcription",
    *_SHARD_SUFFIXES,
)
# Any JSON file has rows without audio, but only a manifest has these problems.
_OF_A_REAL_ROW = ("command_not_allowed", "remote_audio", "unsupported_audio", "bad_encoding", "bad_number")
_SHARD_NUMBER = re.compile(r"(\d{4,}.*|\d+)(?=\.\w+$)")


def split_of(name: str) -> str | None:
    """The last such word counts: Kaldi's `train_dev` is a dev set."""
    words = reversed(re.split(r"[^a-z]+", name.lower()))
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def is_manifest_name(name: str) -> bool:
    return suffix_of(name) in _SUFFIXES


def candidates_in(listing: Listing) -> list[Path]:
    """The files that may be manifests, going by their names. A set of shards is one path with a `*`."""
    names = [
        name for name in listing.files if is_manifest_name(name) and not _is_about_one_clip(name, listing)
    ]
    if "etc" in listing.folders:
        names += [
            f"etc/{name}"
            for name in Listing.of(listing.path / "etc").files
            if name.endswith(".transcription")
        ]
    sets: dict[str, list[str]] = {}
    for name in names:
        unnumbered = _SHARD_NUMBER.sub("*", name) if name.endswith(_SHARD_SUFFIXES) else name
        sets.setdefault(unnumbered, []).append(name)
    return [listing.path / (group[0] if len(group) == 1 else _pattern(group)) for group in sets.values()]


def _pattern(names: list[str]) -> str:
    return f"{os.path.commonprefix(names)}*{Path(names[0]).suffix}"  # noqa: RUF071 (names, not paths)


def _is_about_one_clip(name: str, listing: Listing) -> bool:
    return name.endswith(".json") and stem_of(name) in listing.audio_by_stem


def manifests_in(listing: Listing) -> list[Path]:
    """The candidates that list utterances, with Lhotse's several views of one set counted once."""
    paths = candidates_in(listing)
    # A file that is named for a split counts even if it is broken, or its sibling would stand in for it.
    found = [path for path in paths if split_of(path.name) or "*" in path.name or lists_utterances(path)]
    return [path for path in found if not _has_better_view(path)]


def _has_better_view(path: Path) -> bool:
    if "recordings" in path.name:
        return twin_of(path, "recordings") is not None
    return "supervisions" in path.name and path.with_name(path.name.replace("supervisions", "cuts")).is_file()


def lists_utterances(path: Path) -> bool:
    try:
        rows = islice(read_file(path, Reading(need_text=False)), 200)
        return any(isinstance(row, Utterance) or row.reason in _OF_A_REAL_ROW for row in rows)
    except (HarkenError, OSError):
        return False
