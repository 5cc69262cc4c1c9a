"""Reads a corpus in place, in any supported format. docs/formats.md describes them."""

from itertools import chain
from pathlib import Path

from harken.data.formats.folders import holds_corpus, read_path, splits_in
from harken.data.formats.listing import is_audio
from harken.data.formats.manifests import is_manifest_name, lists_utterances
from harken.data.formats.paths import absolute
from harken.data.formats.patterns import matches_of
from harken.data.formats.reading import Reading, ReadOptions
from harken.errors import HarkenError

__all__ = ["ReadOptions", "Reading", "is_corpus", "read", "splits"]

_DEFAULTS = ReadOptions()


def read(path: Path, options: ReadOptions = _DEFAULTS, *, need_text: bool = True) -> Reading:
    """Start on a file, a folder, or a pattern with `*`. No audio is opened.

    A fault of one row becomes a `Problem` among the rows. A fault of the whole input raises `HarkenError`:
    here if it shows at the start, and otherwise when the rows reach it.
    """
    path = absolute(path)
    reading = Reading(options, need_text)
    rows = read_path(path, reading)
    if (first := next(rows, None)) is None:
        raise HarkenError(f"{path} holds no rows. Give a corpus with at least one utterance.")
    reading.rows = chain([first], rows)
    return reading


def splits(path: Path) -> dict[str, Path]:
    """The parts of a folder that holds more than one of train, dev and test; otherwise empty.

    A key is "train", "dev" or "test", or the part's own name where the folder has several of that kind.
    A split of several shards is a pattern, which `read` takes but which does not itself exist.
    """
    path = absolute(path)
    return splits_in(path) if path.is_dir() else {}


def is_corpus(path: Path) -> bool:
    """False for an audio file, for a folder of nothing but audio, and for a path that does not exist."""
    path = absolute(path)
    if path.is_dir():
        return holds_corpus(path)
    if path.is_file():
        return not is_audio(path.name) and (is_manifest_name(path.name) or lists_utterances(path))
    return any(is_corpus(match) for match in matches_of(path) if match.exists())
