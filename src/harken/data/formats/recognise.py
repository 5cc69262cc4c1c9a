"""Tells a file's format, by its content wherever that can tell, and starts the right reader."""

import gzip
import zlib
from itertools import chain, islice
from pathlib import Path

from harken.data.formats import kaldi
from harken.data.formats.jsonl import read_objects
from harken.data.formats.lhotse import lhotse_kind, read_lhotse
from harken.data.formats.lines import BOM, GZIP_MAGIC, open_text
from harken.data.formats.listing import is_audio
from harken.data.formats.paths import anchor
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.records import RecordReader
from harken.data.formats.shards import read_shard
from harken.data.formats.sphinx import read_sphinx
from harken.data.formats.table import read_table
from harken.data.formats.tree import CHAPTER_SUFFIX, read_chapter
from harken.errors import HarkenError

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel workbook. Save it as plain .xlsx or CSV.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run git lfs pull.",
    b"ARROW1": "is an Arrow file. Write it as Parquet, for example with Dataset.to_parquet.",
    b"\xff\xff\xff\xff": "is an Arrow stream. Write it as Parquet, for example with Dataset.to_parquet.",
    b"BZh9": "is compressed with bzip2, and only gzip is read. Decompress it.",
    b"\xfd7zXZ": "is compressed with xz, and only gzip is read. Decompress it.",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard, and only gzip is read. Decompress it.",
}


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, reading: Reading) -> Rows:
    if not path.is_file():
        raise HarkenError(
            f"{path} is a pipe or a device, and a corpus is read more than once. Save it to a file."
        )
    reading.depends_on.append(path)
    if is_audio(path.name):
        raise HarkenError(f"{path} is one audio file, not a corpus. Name a manifest, or a folder.")
    if path.name in kaldi.FILE_NAMES and path.with_name("wav.scp").is_file():
        return kaldi.read_kaldi(path.parent, reading)
    if path.name in kaldi.FILE_NAMES or path.name == "feats.scp":
        raise HarkenError(
            f"{path} is part of a Kaldi folder, whose audio must be listed in a wav.scp beside it."
        )
    if path.suffix in (".transcription", ".fileids"):
        return read_sphinx(path, reading)
    if path.name.endswith(CHAPTER_SUFFIX):
        return read_chapter(path, reading)
    return _read_binary(path, reading) or _read_text(path, reading)


def _read_binary(path: Path, reading: Reading) -> Rows | None:
    with path.open("rb") as file:
        head = file.read(512)
    for magic, cause in _REFUSED.items():
        if head.startswith(magic):
            raise HarkenError(f"{path} {cause}")
    # pyarrow and openpyxl take long to import, and most corpora need neither.
    if head.startswith(b"PAR1"):
        from harken.data.formats.parquet import read_parquet

        return read_parquet(path, reading)
    if head.startswith(b"PK\x03\x04"):
        from harken.data.formats.workbook import read_workbook

        return read_workbook(path, reading)
    if head.startswith(GZIP_MAGIC):
        head = _unpacked_head(path)
    return (
        read_shard(path, reading)
        if head[257:263] in (b"ustar\0", b"ustar ") or path.suffix == ".tar"
        else None
    )


def _unpacked_head(path: Path) -> bytes:
    try:
        with gzip.open(path) as file:
            return file.read(512)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return b""  # Reading it as text reports the damage.


def _read_text(path: Path, reading: Reading) -> Rows:
    with open_text(path) as stream:
        head = stream.read(4096).lstrip(BOM + " \t\n")
    if head.count("\0") > 3:  # A few turn up in text that was exported from fixed-width fields.
        raise HarkenError(f"{path} is a binary file in no known corpus format; docs/formats.md lists them.")
    if suffix_of(path.name) in _JSON_SUFFIXES or "".join(head[:100].split()).startswith(('{"', '[{"')):
        return _read_json(path, reading)
    return read_table(path, reading)


def _read_json(path: Path, reading: Reading) -> Rows:
    objects = read_objects(path)
    top = list(islice(objects, 10))
    records = chain(top, objects)
    first = next((record for _, record in top if isinstance(record, dict)), {})
    if kind := lhotse_kind(first):
        return read_lhotse(path, kind, reading)
    reader = RecordReader(path, reading)
    rows = (
        reader(record, line) if isinstance(record, dict) else record.at(path, line)
        for line, record in records
    )
    return anchor(rows, path, reading)
