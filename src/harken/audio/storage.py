"""Gets at the bytes of a clip, wherever they are kept: a file, an archive, a command, Parquet or a store."""

import functools
import hashlib
import io
import os
import shutil
import signal
import stat
import struct
import subprocess
import tempfile
import time
import zlib
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from harken.audio import remote, remote_cache
from harken.audio.source import AudioError, Source, truncated
from harken.audio.urls import url_of
from harken.files import cache_folder, replacing

MAX_UNPACKED_BYTES = 8 * 2**30
"""For one Parquet row group, or the output of one command."""
MAX_COMMAND_SECONDS = 600.0
_ENTRY = struct.Struct("<QQQI")
"""An unpacked row group starts with a row number, offset, size and checksum for each cell."""


def open_bytes(source: Source, resources: ExitStack) -> tuple[BinaryIO, int]:
    """A stream of the encoded audio file, and its size."""
    stream: IO[bytes]
    start = 0
    if source.storage == "command":
        stream = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        size = _run(source.member, source.path, stream)
    elif url := url_of(source.path):
        stream, start, size = _open_remote(replace(source, path=url), resources)
    elif source.storage == "parquet":
        regular_file_size(source.path)
        cell = _read_cell(source.path, source.member)
        stream, size = io.BytesIO(cell), len(cell)
    else:
        size = regular_file_size(source.path)
        stream = resources.enter_context(open(source.path, "rb"))  # noqa: PTH123, SIM115
        if source.storage == "bytes":
            start, length = map(int, source.member.split(":"))
            if start + length > size:
                raise truncated(f"the archive ends after {size:,} bytes")
            size = length
    return cast(BinaryIO, _Window(stream, start, size)), size


def shard_of(source: Source) -> tuple[str, str]:
    """The file and the part of it that is fetched for a clip: all of it, or a column of a row group."""
    if source.storage != "parquet":
        return source.path, ""
    group, _, column = source.member.split(":", 2)
    return source.path, f"{group}:{column}"


def fetch(source: Source) -> None:
    """Have a remote clip's whole shard in the cache, since its other clips will soon be read too."""
    _open_shard(source).close()


def _open_shard(source: Source) -> BinaryIO:
    url, part = shard_of(source)

    def unpack(reserve: remote_cache.Reserve) -> None:
        group, _, column = part.partition(":")
        cells = _read_group(io.BufferedReader(remote.RangeReader(url)), int(group), column)
        _unpack(cells, reserve(cells.nbytes + len(cells) * _ENTRY.size))

    return remote_cache.open_part(url, part, unpack) if part else remote_cache.open_copy(url)


def _open_remote(source: Source, resources: ExitStack) -> tuple[IO[bytes], int, int]:
    """A stream, and the audio file's start and size in it. One member is not worth its whole archive."""
    if source.storage == "bytes":
        start, size = map(int, source.member.split(":"))
        if copy := remote_cache.open_if_there(source.path):
            return resources.enter_context(copy), start, size
        content = remote.read_range(source.path, start, size)
        return io.BytesIO(content), 0, len(content)
    copy = resources.enter_context(_open_shard(source))
    if source.storage != "parquet":
        return copy, 0, _size(copy)
    if (cell := _cell_in(copy, int(source.member.split(":")[1]))) is None:
        remote_cache.discard(*shard_of(source))
        raise AudioError("inaccessible_audio", "has a damaged copy in the cache, which is now removed.")
    return io.BytesIO(cell), 0, len(cell)


def regular_file_size(path: str) -> int:
    """Opening a pipe or a device could wait for ever, so look before opening."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError, ValueError):  # ValueError: a NUL in the name.
        raise AudioError("missing_audio", "does not exist. Restore the file or correct the path.") from None
    if not stat.S_ISREG(status.st_mode):
        raise AudioError("unreadable_audio", "is a folder, pipe or device. Name a file.")
    return status.st_size


class _Window(io.RawIOBase):
    """A range of another stream. A wild seek never raises, since C decoders would print the traceback."""

    def __init__(self, stream: IO[bytes], start: int, size: int) -> None:
        self._stream, self._start, self._size, self._position = stream, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = min(max(0, (0, self._position, self._size)[whence] + offset), self._size)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._start + self._position)
        content = self._stream.read(min(len(buffer), self._size - self._position))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _run(command: str, folder: str, output: IO[bytes]) -> int:
    """Run `command` into `output`, and return the bytes written."""
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,  # So that a whole pipeline can be stopped.
        )
        try:
            _wait_within_limits(process, output, errors)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            errors.seek(max(0, _size(errors) - 300))
            said = " ".join(errors.read().decode(errors="replace").split()) or "no message"
            raise AudioError(
                "command_failed", f"exited with status {process.returncode} ({said}). Try it in {folder}."
            )
    return _size(output)


def _wait_within_limits(process: subprocess.Popen[bytes], *outputs: IO[bytes]) -> None:
    deadline = time.monotonic() + MAX_COMMAND_SECONDS
    while (in_time := time.monotonic() < deadline) and sum(map(_size, outputs)) <= MAX_UNPACKED_BYTES:
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.02)
            return
    limit = f"{MAX_UNPACKED_BYTES:,} bytes of output" if in_time else f"{MAX_COMMAND_SECONDS:g} s"
    raise AudioError("command_failed", f"passed the limit of {limit}. Save its audio to a file instead.")


def _size(stream: IO[bytes]) -> int:
    return os.fstat(stream.fileno()).st_size


def _read_cell(path: str, member: str) -> bytes:
    """The audio file in the Parquet cell "ROW_GROUP:ROW:COLUMN".

    Parquet can only decompress a whole row group, which may be 200 MB for a clip of 200 kB, and shuffled
    training wants another group for every clip. So each group is unpacked into the cache, and read by offset.
    """
    group_text, row_text, column = member.split(":", 2)
    group, row, status = int(group_text), int(row_text), Path(path).stat()
    version = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    unpacked = cache_folder() / "parquet" / _name(path) / version / f"{group}-{_name(column)}"
    if (cell := _read_unpacked(unpacked, row)) is not None:
        return cell
    with suppress(OSError):  # Without a cache it still works, though slowly in shuffled order.
        unpacked.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(unpacked.with_suffix(".lock")):
            if _read_unpacked(unpacked, row) is None:
                for stale in set(unpacked.parents[1].iterdir()) - {unpacked.parent}:
                    shutil.rmtree(stale, ignore_errors=True)
                with replacing(unpacked) as draft:
                    _unpack(_read_group(path, group, column), draft)
        if (cell := _read_unpacked(unpacked, row)) is not None:
            return cell
    cells = _remembered_group(path, group, column, version)
    if not 0 <= row < len(cells):
        raise AudioError(
            "missing_audio", f"does not exist: the group has {len(cells)} rows. Correct the row."
        )
    return cells[row].as_py() or b""


def _name(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _read_unpacked(path: Path, row: int) -> bytes | None:
    with suppress(OSError), path.open("rb") as stream:
        return _cell_in(stream, row)
    return None


def _cell_in(stream: IO[bytes], row: int) -> bytes | None:
    with suppress(struct.error):
        stream.seek(row * _ENTRY.size)
        stated_row, offset, size, checksum = _ENTRY.unpack(stream.read(_ENTRY.size))
        if stated_row == row and 0 < offset <= os.fstat(stream.fileno()).st_size - size:
            stream.seek(offset)
            cell = stream.read(size)
            return cell if zlib.crc32(cell) == checksum else None
    return None


def _unpack(cells: pa.ChunkedArray, path: Path) -> None:
    with path.open("wb") as stream:
        index = bytearray()
        stream.seek(len(cells) * _ENTRY.size)
        for row, scalar in enumerate(cells):
            cell = scalar.as_py() or b""
            index += _ENTRY.pack(row, stream.tell(), len(cell), zlib.crc32(cell))
            stream.write(cell)
        stream.seek(0)
        stream.write(index)


@functools.lru_cache(maxsize=2)
def _remembered_group(path: str, group: int, column: str, version: str) -> pa.ChunkedArray:
    return _read_group(path, group, column)


def _read_group(path: str | IO[bytes], group: int, column: str) -> pa.ChunkedArray:
    try:
        with pq.ParquetFile(path, pre_buffer=False) as file:
            if (size := file.metadata.row_group(group).total_byte_size) > MAX_UNPACKED_BYTES:
                raise AudioError(
                    "too_large",
                    f"is in a row group of {size:,} bytes, and the limit is {MAX_UNPACKED_BYTES:,}. "
                    "Write the table with a smaller row_group_size.",
                )
            cells = file.read_row_group(group, [column], use_threads=False).column(0)
        if pa.types.is_struct(cells.type):
            cells = cells.flatten()[cells.type.names.index("bytes")]
        return cells.cast(pa.large_binary())
    except (pa.ArrowException, OSError, IndexError, ValueError) as error:
        raise AudioError("unreadable_audio", f"cannot be unpacked ({error}). Copy the table again.") from None
