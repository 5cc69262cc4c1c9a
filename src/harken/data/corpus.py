"""The usable rows of a corpus, as an Arrow table in a file that processes share by mapping it."""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harken.audio.source import Source
from harken.audio.urls import URL_START
from harken.data.utterance import Utterance
from harken.errors import HarkenError
from harken.files import replacing

TEXT, _F64, _I64 = pa.large_string(), pa.float64(), pa.int64()
SOURCE_COLUMNS = dict.fromkeys(["path", "storage", "member"], TEXT)
SOURCE_COLUMNS |= {"offset": _F64, "duration": _F64, "channel": _I64}
UTTERANCE_COLUMNS = {"id": TEXT, "text": TEXT, "file": TEXT, "line": _I64, "speaker": TEXT, "language": TEXT}
UTTERANCE_COLUMNS |= {"prompt": TEXT, "fields": TEXT, "timeline": TEXT}  # The last two are JSON, or null.
_CHECKSUM_BYTES = 64
"""Arrow trusts a mapped file, so a checksum goes before it, padded to keep the buffers aligned."""
FRAMES_PER_SECOND = 100
"""Assumed for features with no stated duration."""


class Corpus:
    """An immutable sequence of utterances. `harken.data.audit.audit` makes one.

    It is a list of positions in mapped Arrow tables. There is no Python object per row whose reference count
    could change, so forked workers share all of it.
    """

    def __init__(self, parts: Sequence["MappedTable"], positions: np.ndarray) -> None:
        self._parts = tuple(parts)
        self._positions = positions
        self._table = pa.concat_tables(part.table.replace_schema_metadata() for part in parts)
        self._utterances = self._table.select([*UTTERANCE_COLUMNS, *SOURCE_COLUMNS])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._parts, self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Utterance:
        return _utterance(self._utterances.slice(self._positions[index], 1).to_pylist()[0])

    def __iter__(self) -> Iterator[Utterance]:
        return map(_utterance, python_values(self._utterances.take(self._positions)))

    def __repr__(self) -> str:
        return f"<Corpus of {len(self):,} utterances>"

    def select(self, indices: Sequence[int] | np.ndarray) -> Self:
        """The rows at `indices`, in that order, or those where a boolean mask is true."""
        chosen = np.asarray(indices)
        return type(self)(self._parts, self._positions[chosen if chosen.size else slice(0)])

    @classmethod
    def concat(cls, corpora: Sequence["Corpus"]) -> Self:
        if not corpora:
            raise ValueError("There must be at least one corpus to join.")
        kinds = {corpus.feature_dim: corpus for corpus in corpora if len(corpus)}
        if len(kinds) > 1:
            found = "; ".join(f"{corpus[0].file} holds {input_kind(dim)}" for dim, corpus in kinds.items())
            raise HarkenError(f"{found}. One model takes one kind of input, so use them in separate runs.")
        starts = np.cumsum([0, *(len(corpus._table) for corpus in corpora)])
        positions = [corpus._positions + start for corpus, start in zip(corpora, starts, strict=False)]
        return cls([part for corpus in corpora for part in corpus._parts], np.concatenate(positions))

    def table(self) -> pa.Table:
        """A copy of every column, from which `Corpus` can be built again."""
        return self._table.take(self._positions)

    def column(self, name: str) -> pa.ChunkedArray:
        """A field of `Utterance` or `Source`, or one of the audit's measurements, for every row."""
        return self._table[name].take(self._positions)

    def array(self, name: str) -> np.ndarray:
        """A numeric column, read-only, with NaN where a value is not given."""
        return _read_only(self.column(name).to_numpy())

    def texts(self) -> Iterator[str]:
        return python_values(self.column("text"))

    def characters_per_second(self) -> np.ndarray:
        return np.asarray(pc.utf8_length(self.column("text")).to_numpy() / self.seconds)

    @cached_property
    def num_samples(self) -> np.ndarray:
        """True lengths at each clip's own rate. For features, frames."""
        return self.array("num_samples")

    @cached_property
    def sample_rates(self) -> np.ndarray:
        """0 for features."""
        return self.array("sample_rate")

    @cached_property
    def seconds(self) -> np.ndarray:
        stated, is_audio = self.array("duration"), self.sample_rates > 0
        measured = self.num_samples / np.where(is_audio, self.sample_rates, FRAMES_PER_SECOND)
        return _read_only(np.where(~is_audio & (stated > 0), stated, measured))

    @cached_property
    def feature_dim(self) -> int | None:
        """The width of precomputed features. None for audio."""
        if not len(self) or self.sample_rates[0]:
            return None
        return int(self._table["width"][self._positions[0]].as_py())

    @cached_property
    def runs_commands(self) -> bool:
        return "command" in self.column("storage").unique().to_pylist()

    @cached_property
    def remote_rows(self) -> np.ndarray:
        """A mask of those whose audio is at a URL."""
        return _read_only(pc.match_substring_regex(self.column("path"), URL_START).to_numpy())

    @cached_property
    def speakers(self) -> list[str]:
        """The known speakers' names, sorted."""
        return sorted(self.column("speaker").unique().drop_null().to_pylist())

    @cached_property
    def languages(self) -> list[str | None]:
        """Those that the rows name, with None if some name none."""
        return self.column("language").unique().to_pylist()

    @cached_property
    def field_counts(self) -> dict[str, int]:
        """For each of the rows' other fields, how many have a value for it."""
        counts: Counter[str] = Counter()
        for entry in python_values(self.column("fields").drop_null().value_counts()):
            counts.update(dict.fromkeys(json.loads(entry["values"]), entry["counts"]))
        return dict(counts.most_common())

    @cached_property
    def speaker_codes(self) -> np.ndarray:
        """Each row's index in `speakers`, or -1."""
        codes = pc.index_in(self.column("speaker"), value_set=pa.array(self.speakers, TEXT))
        return _read_only(codes.fill_null(-1).to_numpy().astype(np.int64))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the texts and the decoded audio (after a quick audit, its lengths), in order."""
        content = np.where(np.isnan(self.array("peak")), np.uint64(0), self.array("digest"))
        text_bytes = pc.binary_length(self.column("text")).to_numpy()
        result = hashlib.sha256()
        for numbers in (self.num_samples, self.sample_rates, content, text_bytes):
            result.update(numbers.astype("<u8").tobytes())
        for text in self.texts():
            result.update(text.encode())
        return result.hexdigest()[:32]


def input_kind(feature_dim: int | None) -> str:
    return f"features of width {feature_dim}" if feature_dim else "audio"


def _read_only(values: np.ndarray) -> np.ndarray:
    values.flags.writeable = False
    return values


def _utterance(row: dict[str, Any]) -> Utterance:
    source = Source(**{name: row.pop(name) for name in SOURCE_COLUMNS})
    fields = row.pop("fields")
    return Utterance(source=source, fields=json.loads(fields) if fields else {}, **row)


def python_values(values: pa.Table | pa.ChunkedArray) -> Iterator[Any]:
    """A table's rows or a column's values, of which only a few thousand are Python objects at a time."""
    for start in range(0, len(values), 4096):
        yield from values.slice(start, 4096).to_pylist()


@dataclass(frozen=True, eq=False)
class MappedTable:
    """A table, and the file that it is mapped from, if any."""

    table: pa.Table
    path: Path | None = None
    checksum: bytes = b""

    @classmethod
    def save(cls, table: pa.Table, path: Path) -> Self:
        with replacing(path) as draft:
            with pa.OSFile(bytes(draft), "wb") as stream:
                stream.write(bytes(_CHECKSUM_BYTES))
                with pa.ipc.new_stream(stream, table.schema) as writer:
                    writer.write_table(table)
            checksum = _checksum(draft)
            with draft.open("r+b") as stream:
                stream.write(checksum)
            return cls(_map(draft), path, checksum)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """None if the file is absent or damaged."""
        try:
            checksum = _stated_checksum(path)
            return cls(_map(path), path, checksum) if checksum == _checksum(path) else None
        except (OSError, pa.ArrowException):
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker maps the same file. If that has been replaced or removed, it gets a copy.
        if self.path is not None and _stated_checksum(self.path) == self.checksum:
            return _reopen, (self.path, self.checksum)
        return MappedTable, (self.table,)


def _reopen(path: Path, checksum: bytes) -> MappedTable:
    if _stated_checksum(path) != checksum:
        raise HarkenError(f"The corpus index {path} changed while it was in use. Run the command again.")
    return MappedTable(_map(path), path, checksum)


def _map(path: Path) -> pa.Table:
    with pa.memory_map(bytes(path)) as stream:
        return pa.ipc.open_stream(stream.read_buffer().slice(_CHECKSUM_BYTES)).read_all()


def _stated_checksum(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(_CHECKSUM_BYTES)
    except OSError:
        return b""


def _checksum(path: Path) -> bytes:
    value = 0
    with path.open("rb") as stream:
        stream.seek(_CHECKSUM_BYTES)
        while block := stream.read(2**20):
            value = zlib.crc32(block, value)
        return f"{value:08x} {stream.tell()}".encode().ljust(_CHECKSUM_BYTES)
