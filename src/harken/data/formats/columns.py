"""What Parquet and Arrow tables share: which columns to read, and how their cells become a row."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from harken.audio.source import Source
from harken.data.formats.delimited import check_columns
from harken.data.formats.fields import listed, other_names, roles_of
from harken.data.formats.records import ALREADY_CUT, RecordReader
from harken.data.reading import Reading
from harken.data.utterance import Problem, Utterance
from harken.errors import HarkenError


class Columns:
    """`embedded` is the one that holds the audio's bytes, if any does, and `names` are the others to read."""

    def __init__(
        self, schema: pa.Schema, read: Callable[[str], pa.ChunkedArray], path: Path, reading: Reading
    ) -> None:
        roles = dict(roles_of(tuple(schema.names)))
        self.embedded = embedded = _embedding_column(schema, roles.get("audio"))
        if not embedded and "audio" not in roles and "features" not in roles:
            raise HarkenError(
                f"{path} has no column of audio, only {listed(schema.names)}. Name one 'audio'."
            )
        check_columns(tuple(schema.names), path, reading)
        others = {field.name for field in schema if _is_small(field.type)} & {*other_names((*schema.names,))}
        if embedded:
            if "id" in roles and _has_repeats(read(roles["id"])):
                # FLEURS numbers its sentences, and has several speakers read each.
                reading.note(
                    f"{path}: '{roles.pop('id')}' has repeated values, so rows are named by position."
                )
            if "offset" in roles:
                reading.note(f"{path}: '{roles['offset']}' {ALREADY_CUT}")
            unread = {roles.get(role) for role in ("audio", "features", "offset", "end")}
            wanted = (others | set(roles.values())) - unread
        else:  # The columns that can hold times come along, so that one which may place a segment is named.
            wanted = others | set(roles.values()) | {it.name for it in schema if _may_hold_times(it.type)}
        self.names = [name for name in dict.fromkeys(schema.names) if name in wanted]
        kind = schema.field(embedded).type if embedded else pa.null()
        self.has_paths = pa.types.is_struct(kind) and kind.get_field_index("path") >= 0
        """Whether the embedded column may name a file in place of bytes."""
        self._labels = {column: names for column, names in _class_labels(schema).items() if column in wanted}
        self._reader = RecordReader(path, reading)

    def row(self, record: dict[str, Any], line: int, audio: Source | None) -> Utterance | Problem:
        record |= {column: names.get(record[column]) for column, names in self._labels.items()}
        if self.embedded:
            record["audio"] = record.pop(self.embedded, None)
        return self._reader(record, line, audio)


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


def _has_repeats(column: pa.ChunkedArray) -> bool:
    ids = column.drop_null()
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
