"""Arrow files, as `datasets` saves them. Embedded audio is read where it lies. A line is a row's number."""

import mmap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from harken.audio.remote_cache import open_file
from harken.audio.source import Source
from harken.audio.urls import location_of
from harken.data.formats.columns import Columns
from harken.data.formats.fields import roles_of
from harken.data.paths import resolve_paths
from harken.data.reading import File, Reading, Rows
from harken.errors import HarkenError

_FILE, _STREAM = b"ARROW1", b"\xff\xff\xff\xff"


def read(file: File, reading: Reading) -> Rows | None:
    is_arrow = file.magic.startswith((_FILE, _STREAM))
    return resolve_paths(_read_arrow(file, reading), file.path, reading) if is_arrow else None


def _read_arrow(file: File, reading: Reading) -> Rows:
    with open_file(file.path) as stream:
        content = pa.py_buffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    try:
        table = (pa.ipc.open_file if file.magic.startswith(_FILE) else pa.ipc.open_stream)(content).read_all()
        table.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise HarkenError(f"{file.path} is a damaged Arrow file ({error}). Copy it again.") from None
    columns, line = Columns(table.schema, table.column, file.path, reading), 0
    is_unnamed = "id" not in roles_of(tuple(columns.names))
    for batch in table.to_batches(4096):
        records, sources = batch.select(columns.names).to_pylist(), list[Source | None]([None] * len(batch))
        if columns.embedded:
            cells = batch[columns.embedded]
            parts = dict(zip(cells.type.names, cells.flatten(), strict=True)) if cells.type.num_fields else {}
            sources = list(_sources(parts.get("bytes", cells), content, file.path))
            for record, path in zip(
                records, parts["path"].to_pylist() if "path" in parts else (), strict=False
            ):
                record[columns.embedded] = path
        for record, source in zip(records, sources, strict=True):
            line += 1
            if source and is_unnamed:
                record["id"] = f"{file.path.name}:{line}"
            yield columns.row(record, line, source)


def _sources(cells: pa.Array, content: pa.Buffer, path: Path) -> Iterator[Source | None]:
    """Where each cell's bytes lie in the file, which is mapped as `content`."""
    if cells.null_count == len(cells):
        yield from [None] * len(cells)
        return
    offsets, values = cells.buffers()[1], cells.buffers()[-1]
    start = values.address - content.address if values else -1
    if pa.types.is_binary_view(cells.type) or not 0 <= start < content.size:
        raise HarkenError(
            f"{path} is compressed or holds views, so its clips cannot be read by offset. Write Parquet."
        )
    edges = np.frombuffer(offsets, np.int64 if cells.type == pa.large_binary() else np.int32)[cells.offset :]
    location, spans = location_of(path), pairwise(edges[: len(cells) + 1].tolist())
    for (first, stop), is_filled in zip(spans, cells.is_valid().to_pylist(), strict=True):
        yield Source(location, "bytes", f"{start + first}:{stop - first}") if is_filled else None
