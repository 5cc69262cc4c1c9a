"""The formats that a corpus can have, one in each module. docs/formats.md describes them."""

from collections.abc import Callable
from pathlib import Path

from harken.data.listing import is_audio, suffix_of
from harken.data.reading import File, Reading, Rows
from harken.errors import HarkenError
from harken.textfiles import read_text

from . import arrow, delimited, jsonl, kaldi, lhotse, librispeech, ljspeech, parquet, sphinx, tar, timed, xlsx

Reader = Callable[[File, Reading], Rows | None]
"""Returns None if the file is not of its format."""

_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel workbook. Save it as plain .xlsx or CSV.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run git lfs pull.",
    b"BZh9": "is compressed with bzip2, and only gzip is read. Decompress it.",
    b"\xfd7zXZ": "is compressed with xz, and only gzip is read. Decompress it.",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard, and only gzip is read. Decompress it.",
}


def _refuse_binary(file: File, reading: Reading) -> None:
    for magic, cause in _REFUSED.items():
        if file.magic.startswith(magic):
            raise HarkenError(f"{file.path} {cause}")
    if read_text(file.path, 4096).count("\0") > 3:  # Exports from fixed-width fields leave a few in text.
        raise HarkenError(f"{file.path} is a binary file in no known format; docs/formats.md lists them.")


FORMATS: dict[Reader, tuple[str, ...]] = {
    kaldi.read: (),
    timed.read: (),
    sphinx.read: (".transcription",),
    librispeech.read: (librispeech.MLS_TRANSCRIPTS,),
    parquet.read: (".parquet",),
    arrow.read: (".arrow",),
    xlsx.read: (".xlsx",),
    tar.read: (".tar",),
    _refuse_binary: (),
    lhotse.read: (),
    tar.read_nemo: (),
    jsonl.read: jsonl.SUFFIXES,
    tar.read_list: (".list",),
    delimited.read: (".csv", ".tsv"),
    ljspeech.read: (),
}
"""The readers, in the order in which they are asked, with the suffixes or names to look for in a folder."""
_MANIFEST_NAMES = {name for names in FORMATS.values() for name in names}


def is_manifest_name(name: str) -> bool:
    return suffix_of(name) in _MANIFEST_NAMES


def may_be_manifest(name: str) -> bool:
    return is_manifest_name(name) or name.lower() in _MANIFEST_NAMES


def read_file(path: Path, reading: Reading) -> Rows:
    if not path.is_file():
        raise HarkenError(f"{path} is a pipe or a device, and a corpus is read twice. Save it to a file.")
    if is_audio(path.name):
        raise HarkenError(f"{path} is one audio file, not a corpus. Name a manifest, or a folder.")
    reading.depends_on.append(path)
    file = File(path)
    for read in FORMATS:
        if rows := read(file, reading):
            return rows
    if file.top:
        line = file.top[0][1]
        raise delimited.no_header(path, line.split(delimited.delimiter_of(line)))
    return iter(())
