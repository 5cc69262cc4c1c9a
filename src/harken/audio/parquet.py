"""Random access to audio files that are embedded in Parquet.

Parquet can only decompress a whole row group, which may be 200 MB for a clip of 200 kB, and shuffled training
wants another group for every clip. So each group is unpacked into the cache once, and then read by offset.
"""

import functools
import hashlib
import os
import shutil
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from harken.audio import faults
from harken.audio.faults import AudioError
from harken.files import cache_folder, replacing

_ENTRY = struct.Struct("<QQQI")
"""An unpacked group starts with a row number, offset, size and checksum for each cell."""


def read_cell(path: str, member: str) -> bytes:
    """The audio file in the cell "ROW_GROUP:ROW:COLUMN"."""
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
                _remove_other_versions(unpacked.parent)
                _unpack(_read_group(path, group, column), unpacked)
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
    with suppress(OSError, struct.error), path.open("rb") as stream:
        stream.seek(row * _ENTRY.size)
        stated_row, offset, size, checksum = _ENTRY.unpack(stream.read(_ENTRY.size))
        if stated_row == row and 0 < offset <= os.fstat(stream.fileno()).st_size - size:
            stream.seek(offset)
            cell = stream.read(size)
            return cell if zlib.crc32(cell) == checksum else None
    return None


def _unpack(cells: pa.ChunkedArray, path: Path) -> None:
    with replacing(path) as draft, draft.open("wb") as stream:
        index = bytearray()
        stream.seek(len(cells) * _ENTRY.size)
        for row, scalar in enumerate(cells):
            cell = scalar.as_py() or b""
            index += _ENTRY.pack(row, stream.tell(), len(cell), zlib.crc32(cell))
            stream.write(cell)
        stream.seek(0)
        stream.write(index)


def _remove_other_versions(folder: Path) -> None:
    for other in folder.parent.iterdir():
        if other != folder:
            shutil.rmtree(other, ignore_errors=True)


@functools.lru_cache(maxsize=2)
def _remembered_group(path: str, group: int, column: str, version: str) -> pa.ChunkedArray:
    return _read_group(path, group, column)


def _read_group(path: str, group: int, column: str) -> pa.ChunkedArray:
    try:
        with pq.ParquetFile(path, pre_buffer=False) as file:
            if (size := file.metadata.row_group(group).total_byte_size) > faults.MAX_UNPACKED_BYTES:
                raise AudioError(
                    "too_large",
                    f"is in a row group of {size:,} bytes, and the limit is {faults.MAX_UNPACKED_BYTES:,}. "
                    "Write the table with a smaller row_group_size.",
                )
            cells = file.read_row_group(group, [column], use_threads=False).column(0)
        if pa.types.is_struct(cells.type):
            cells = cells.flatten()[cells.type.names.index("bytes")]
        return cells.cast(pa.large_binary())
    except (pa.ArrowException, OSError, IndexError, ValueError) as error:
        raise AudioError("unreadable_audio", f"cannot be unpacked ({error}). Copy the table again.") from None
