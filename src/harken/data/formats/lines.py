"""Text files as people save them: gzipped or not, in UTF-8, -16 or -32, with any line ending."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from harken.data.formats import limits
from harken.errors import HarkenError

Lines = Iterator[tuple[int, str]]

BOM = "\ufeff"
GZIP_MAGIC = b"\x1f\x8b"
_DOS_END_OF_FILE = "\x1a"


def read_lines(path: Path, *, keep_blank: bool = False) -> Lines:
    """Yield each line with its number. Only CR and LF end a line, so U+2028 stays inside its text."""
    with open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(limits.LINE_CHARACTERS + 1), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > limits.LINE_CHARACTERS:
                raise HarkenError(
                    f"{path}:{number}: the line is longer than the limit of {limits.LINE_CHARACTERS:,} "
                    "characters. Put each utterance on a line of its own."
                )
            # Files that were joined have a byte order mark wherever one of them began.
            line = line.lstrip(BOM).rstrip(_DOS_END_OF_FILE)
            if keep_blank or (line and not line.isspace()):
                yield number, line


def read_transcript(path: Path) -> str:
    with open_text(path) as stream:
        return _as_transcript(stream, str(path))


def decode_transcript(data: bytes, place: str) -> str:
    with _decoding(io.BufferedReader(io.BytesIO(data)), place) as stream:
        return _as_transcript(stream, place)


def _as_transcript(stream: TextIO, place: str) -> str:
    text = stream.read(limits.LINE_CHARACTERS + 1)
    if len(text) > limits.LINE_CHARACTERS:
        raise HarkenError(
            f"{place} is longer than the limit of {limits.LINE_CHARACTERS:,} characters. "
            "It must hold the transcript of one clip."
        )
    return " ".join(line for line in text.lstrip(BOM).split("\n") if line.strip()).strip()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 arrive as lone surrogates, so that they spoil only their own row."""
    with path.open("rb") as file:
        packed = file.peek(2).startswith(GZIP_MAGIC)
        with _decoding(io.BufferedReader(_Unpacking(file, path)) if packed else file, str(path)) as stream:
            yield stream


@contextmanager
def _decoding(data: "io.BufferedReader[Any]", place: str) -> Iterator[TextIO]:
    encoding = _encoding_of(data.peek(4)[:64])
    try:
        yield io.TextIOWrapper(data, encoding, errors="surrogateescape" if encoding == "utf-8" else "strict")
    except UnicodeError as error:
        raise HarkenError(
            f"{place} starts as {encoding.upper()} text but does not go on so ({error}). Save it as UTF-8."
        ) from None


def _encoding_of(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows by the zero in every other byte of its leading ASCII.
    even, odd = head[0:8:2], head[1:8:2]
    if odd and all(even) and not any(odd):
        return "utf-16-le"
    if odd and all(odd) and not any(even):
        return "utf-16-be"
    return "utf-8"


class _Unpacking(io.RawIOBase):
    """The content of a gzip file, up to the limit."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._content = gzip.GzipFile(fileobj=file)
        self._path = path
        self._limit = limits.unpacked_bytes(path.stat().st_size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._content.readinto(buffer)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise HarkenError(f"{self._path} is a damaged gzip file ({error}). Copy it again.") from None
        if self._content.tell() > self._limit:
            raise HarkenError(
                f"{self._path} unpacks to more than {limits.UNPACKED_RATIO} times its size, which is the "
                "limit. If it really is a manifest, unpack it with gunzip first."
            )
        return count
