"""One reader for each corpus format."""

from pathlib import Path

from harken.data.formats.jsonl import read_objects
from harken.data.formats.listing import walk
from harken.data.formats.paths import anchor
from harken.data.formats.reading import Reading, ReadOptions
from harken.data.formats.records import RecordReader
from harken.data.formats.sphinx import read_sphinx
from harken.data.formats.tree import has_transcripts, read_tree
from harken.errors import HarkenError

__all__ = ["ReadOptions", "Reading", "is_corpus", "read", "splits"]


def read(path: Path, options: ReadOptions | None = None, *, need_text: bool = True) -> Reading:
    path = path.expanduser().absolute()
    reading = Reading(options or ReadOptions(), need_text)
    if not path.exists():
        raise HarkenError(f"{path} does not exist. Give the path of a corpus.")
    if path.is_dir():
        reading.rows = read_tree(path, walk(path), reading)
    elif path.suffix == ".transcription":
        reading.rows = read_sphinx(path, reading)
    else:
        reading.depends_on.append(path)
        reader = RecordReader(path, reading)
        rows = (reader(o, n) if isinstance(o, dict) else o.at(path, n) for n, o in read_objects(path))
        reading.rows = anchor(rows, path, reading)
    return reading


def splits(path: Path) -> dict[str, Path]:
    return {file.stem.rpartition("_")[2]: file for file in path.glob("etc/*.transcription")}


def is_corpus(path: Path) -> bool:
    if path.is_dir():
        return any(map(has_transcripts, walk(path)))
    return path.suffix in (".jsonl", ".json", ".transcription")
