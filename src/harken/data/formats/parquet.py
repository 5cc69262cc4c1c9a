"""Parquet tables, with audio embedded, as on Hugging Face, or named by path. A line is a row's number."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harken.audio.source import Source
from harken.data.formats.delimited import check_columns
from harken.data.formats.fields import listed, other_names, roles_of
from harken.data.formats.records import ALREADY_CUT, RecordReader
from harken.data.paths import resolve_paths
from harken.data.reading import File, Reading, Rows
from harken.errors import HarkenError


def read(file: File, reading: Reading) -> Rows | None:
    is_parquet = file.magic.startswith(b"PAR1")
    return resolve_paths(_read_parquet(file.path, reading), file.path, reading) if is_parquet else None


def _read_parquet(path: Path, reading: Reading) -> Rows:
    try:
        with pq.ParquetFile(path) as table:
            yield from _rows(table, path, reading)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise HarkenError(f"{path} is a damaged Parquet file ({error}). Copy it again.") from None


def _rows(table: pq.ParquetFile, path: Path, reading: Reading) -> Rows:
    schema = table.schema_arrow
    roles = dict(roles_of(tuple(schema.names)))
    embedded = _embedding_column(schema, roles.get("audio"))
    if not embedded and "audio" not in roles and "features" not in roles:
        raise HarkenError(f"{path} has no column of audio, only {listed(schema.names)}. Name one 'audio'.")
    check_columns(tuple(schema.names), path, reading)
    others = [
        name for name in other_names(tuple(schema.names)) if _is_small(schema.types[schema.names.index(name)])
    ]
    if embedded and "id" in roles and _has_repeats(table, roles["id"]):
        # FLEURS numbers its sentences, and has several speakers read each.
        reading.note(f"{path}: '{roles.pop('id')}' has repeated values, so rows are named by position.")
    # The other columns that can hold times come along, so that one which may place a segment is named.
    columns = [field.name for field in schema if field.name in roles.values() or _may_hold_times(field.type)]
    columns += [name for name in others if name not in columns]
    if embedded:
        if "offset" in roles:
            reading.note(f"{path}: '{roles['offset']}' {ALREADY_CUT}")
        columns = [name for role, name in roles.items() if role not in ("audio", "features", "offset", "end")]
        columns += [name for name in others if name not in roles.values()]
        kind = schema.field(embedded).type
        if pa.types.is_struct(kind) and kind.get_field_index("path") >= 0:
            columns.append(f"{embedded}.path")

    labels = {column: names for column, names in _class_labels(schema).items() if column in columns}
    reader = RecordReader(path, reading)
    line = 0
    for group in range(table.num_row_groups):
        filled = _filled_cells(table, group, embedded)
        batches = table.iter_batches(4096, row_groups=[group], columns=columns, use_threads=False)
        for row, record in enumerate(record for batch in batches for record in batch.to_pylist()):
            line += 1
            record |= {column: names.get(record[column]) for column, names in labels.items()}
            if embedded:
                record["audio"] = record.pop(embedded, None)
            cell = Source(str(path), "parquet", f"{group}:{row}:{embedded}") if filled[row] else None
            yield reader(record, line, cell)


def _may_hold_times(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return all(_may_hold_times(part.type) for part in kind)
    return kind in (pa.string(), pa.large_string()) or pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _is_small(kind: pa.DataType) -> bool:
    """Bytes and lists of numbers may be larger than the audio, and are not read."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return kind.value_type in (pa.string(), pa.large_string())
    return _may_hold_times(kind) or pa.types.is_boolean(kind) or pa.types.is_dictionary(kind)


def _class_labels(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """`datasets` stores a class as its number, and the names in the file's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        numbered = (field.name for field in schema if pa.types.is_integer(field.type))
        classes = {name: features.get(name, {}).get("names") for name in numbered}
        return {name: dict(enumerate(names)) for name, names in classes.items() if names}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


def _has_repeats(table: pq.ParquetFile, column: str) -> bool:
    ids = table.read([column], use_threads=False).column(0).drop_null()
    return not pa.types.is_nested(ids.type) and len(ids.unique()) < len(ids)


def _embedding_column(schema: pa.Schema, named_audio: str | None) -> str | None:
    holders = [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary(), pa.binary_view())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    named = named_audio if named_audio in holders else roles_of(tuple(holders)).get("audio")
    return named or (holders[0] if len(holders) == 1 and named_audio is None else None)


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
