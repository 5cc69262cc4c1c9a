"""Parquet tables, with audio embedded, as on Hugging Face, or named by path. A line is a row's number."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harken.audio.remote_cache import open_file
from harken.audio.source import Source
from harken.audio.urls import location_of
from harken.data.formats.columns import Columns
from harken.data.paths import resolve_paths
from harken.data.reading import File, Reading, Rows
from harken.errors import HarkenError


def read(file: File, reading: Reading) -> Rows | None:
    is_parquet = file.magic.startswith(b"PAR1")
    return resolve_paths(_read_parquet(file.path, reading), file.path, reading) if is_parquet else None


def _read_parquet(path: Path, reading: Reading) -> Rows:
    try:
        with open_file(path, in_parts=True) as file, pq.ParquetFile(file, pre_buffer=False) as table:
            yield from _rows(table, path, reading)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise HarkenError(f"{path} is a damaged Parquet file ({error}). Copy it again.") from None


def _rows(table: pq.ParquetFile, path: Path, reading: Reading) -> Rows:
    columns = Columns(
        table.schema_arrow, lambda name: table.read([name], use_threads=False)[0], path, reading
    )
    embedded, location, line = columns.embedded, location_of(path), 0
    names = [*columns.names, f"{embedded}.path"] if columns.has_paths else columns.names
    for group in range(table.num_row_groups):
        filled = _filled_cells(table, group, embedded)
        batches = table.iter_batches(4096, row_groups=[group], columns=names, use_threads=False)
        for row, record in enumerate(record for batch in batches for record in batch.to_pylist()):
            line += 1
            cell = Source(location, "parquet", f"{group}:{row}:{embedded}") if filled[row] else None
            yield columns.row(record, line, cell)


def _filled_cells(table: pq.ParquetFile, group: int, column: str | None) -> list[bool]:
    """Which rows hold audio. The statistics usually tell, which saves reading nearly the whole file."""
    metadata = table.metadata.row_group(group)
    if column is None:
        return [False] * metadata.num_rows
    chunks = (metadata.column(index) for index in range(metadata.num_columns))
    chunk = next(chunk for chunk in chunks if chunk.path_in_schema in (column, f"{column}.bytes"))
    if chunk.statistics and chunk.statistics.has_null_count and chunk.statistics.null_count == 0:
        return [True] * metadata.num_rows
    batches = table.iter_batches(64, row_groups=[group], columns=[chunk.path_in_schema], use_threads=False)
    cells = (pa.Table.from_batches([batch]).flatten().column(0) for batch in batches)
    return [filled for column in cells for filled in column.is_valid().to_pylist()]
