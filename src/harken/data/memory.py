"""Rows that a program holds in memory, stored in the cache as a manifest that the ordinary readers read.

Each clip and each manifest is named by a digest of its content. So the same rows give the same path and a
run resumes, and the subsets of one dataset share their audio.
"""

import datetime
import filecmp
import hashlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import soundfile

from harken.audio.arrays import as_array, as_float, channels_last
from harken.audio.reading import AudioError, open_clip
from harken.audio.source import Source
from harken.console import progress_bar
from harken.data.formats.fields import other_names, roles_of
from harken.data.manifest import store_audio
from harken.errors import HarkenError
from harken.files import cache_folder, expand_home, replacing

log = logging.getLogger(__name__)

Row = Mapping[str, Any]
Data = str | os.PathLike[str] | Iterable[Row]
"""A corpus on disk, or its rows: dicts, or a `datasets.Dataset`."""

_EXAMPLE = '{"audio": samples, "sample_rate": 16000, "text": "good day"}'


def as_path(data: Data, name: str = "data") -> Path:
    """A path as it is, or a manifest of the rows, whose stem is `name`. The rows are read once."""
    if isinstance(data, str | os.PathLike):
        return Path(data)
    rows = _rows_of(data, name)
    home = cache_folder().absolute() / "memory"
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            draft = Path(scratch, "rows")
            path = home / _write_manifest(rows, draft, name, home / "audio") / f"{name}.jsonl"
            # Writing it again would outdate its audit.
            if not (path.exists() and filecmp.cmp(draft, path, shallow=False)):
                with replacing(path) as place:
                    draft.rename(place)
    except (OSError, soundfile.SoundFileError) as error:
        raise HarkenError(
            f"The rows of {name} cannot be stored in {home} ({error}). "
            "Free some space, or set HARKEN_CACHE to a writable folder."
        ) from error
    return path


def _write_manifest(rows: Iterable[Any], path: Path, name: str, audio_folder: Path) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file, progress_bar(f"Storing {name}", None) as advance:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise HarkenError(f"{name}[{index}] is a {type(row).__name__}. Give a dict like {_EXAMPLE}.")
            line = json.dumps(_record(row, name, index, audio_folder), sort_keys=True).encode() + b"\n"
            digest.update(line)
            file.write(line)
            advance(1)
        if not file.tell():
            raise HarkenError(f"{name} holds no rows. Give at least one, such as {_EXAMPLE}.")
    return digest.hexdigest()[:16]


def _record(row: Row, name: str, index: int, audio_folder: Path) -> dict[str, Any]:
    """The row as a manifest's object. A field that the readers would refuse is left for them to refuse."""
    row = {str(key): value for key, value in row.items() if value is not None}
    record = {key: _plain(value) for key, value in row.items()}
    roles = roles_of(tuple(row))
    for key in other_names(tuple(row)):
        if isinstance(row[key], list | tuple) and all(isinstance(item, str) for item in row[key]):
            record[key] = list(row[key])
        elif isinstance(row[key], datetime.date):
            record[key] = str(row[key])
        elif isinstance(record[key], list):
            del record[key]
    for role in ("audio", "features"):
        if role in roles and (path := _path_in(row[roles[role]])):
            record[roles[role]] = path if "://" in path else str(expand_home(path).absolute())
    # Samples win over a path beside them, which in a dataset is often another machine's.
    if held := roles_of(tuple(key for key, value in row.items() if _path_in(value) is None)).get("audio"):
        del record[held]
        record["audio_filepath"] = _store(row[held], row, f"{name}[{index}]['{held}']", audio_folder)
        if "id" not in roles:
            record["id"] = f"{name}-{index}"
        if "offset" in roles and _is_cut_already(record, roles):
            record = {k: v for k, v in record.items() if k not in (roles["offset"], roles.get("end"))}
    return record


def _plain(value: Any) -> Any:
    """What JSON can hold. An array or an object is only named, for the reader to refuse."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return value if isinstance(value, str | int | float) else [type(value).__name__]


def _path_in(audio: Any) -> str | None:
    if isinstance(audio, Mapping) and audio.get("array") is None and audio.get("bytes") is None:
        audio = audio.get("path") or ""
    return os.fspath(audio).strip() if isinstance(audio, str | os.PathLike) else None


def _is_cut_already(record: Row, roles: Mapping[str, str]) -> bool:
    """Datasets keep the times at which a clip stood in its recording. Such a clip is as long as they span."""
    start, end, duration = (record.get(roles.get(role, "")) for role in ("offset", "end", "duration"))
    span = end - start if isinstance(start, Real) and isinstance(end, Real) else duration
    with suppress(AudioError), open_clip(Source(record["audio_filepath"])) as clip:
        return isinstance(span, Real) and abs(float(span) - (clip.stated_length or 0) / clip.rate) < 0.05
    return False


def _store(audio: Any, row: Row, place: str, folder: Path) -> str:
    """The path of a file with the audio: encoded bytes as they are, and samples as WAV."""
    if isinstance(audio, Mapping):
        row = {**row, **audio}
        audio = audio["bytes"] if audio.get("array") is None else audio["array"]
    if isinstance(audio, bytes):
        return store_audio(audio, folder, hashlib.sha256(audio).hexdigest()[:32])

    samples = channels_last(as_array(audio, place), place)
    samples = np.ascontiguousarray(samples if samples.dtype == np.int16 else as_float(samples))
    rate = _plain(row.get("sample_rate") or row.get("sampling_rate"))
    if not isinstance(rate, int | float) or not 1 <= rate < 2**31:
        raise HarkenError(f"{place} is an array, so its row needs a rate in Hz, as in {_EXAMPLE}.")
    subtype = "PCM_16" if samples.dtype == np.int16 else "FLOAT"
    digest = hashlib.sha256(f"{round(rate)} {subtype} {samples.shape}".encode())
    digest.update(samples.ravel().data)
    if not (path := folder / f"{digest.hexdigest()[:32]}.wav").exists():
        with replacing(path) as draft:
            soundfile.write(draft, samples, round(rate), subtype, format="WAV")
    return str(path)


def _rows_of(data: Any, name: str) -> Iterable[Any]:
    if isinstance(data, Mapping):
        first = next(iter(data), "train")
        raise HarkenError(
            f"{name} is a {type(data).__name__} with the keys {list(data)}. If those are splits, give each "
            f"on its own, as in data[{first!r}]. Otherwise give a list of rows such as {_EXAMPLE}."
        )
    datasets = sys.modules.get("datasets")  # Whoever holds a Dataset has imported it.
    if datasets and isinstance(data, datasets.Dataset | datasets.IterableDataset):
        return _dataset_rows(data, datasets, name)
    if hasattr(data, "itertuples"):  # A pandas table, which would iterate over its columns' names.
        return data.to_dict("records")
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise HarkenError(f"{name} is a {type(data).__name__}. Give a path, or rows such as {_EXAMPLE}.")
    return data


def _dataset_rows(data: Any, datasets: Any, name: str) -> Iterator[Row]:
    """Rows come as Arrow, so that `datasets` neither decodes the audio nor widens its integers."""
    if getattr(data, "format", {}).get("type") == "custom":  # `with_transform` makes the rows.
        yield from data
        return
    features = data.features or {}
    labels = {key: kind.names for key, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
    audio = [key for key, kind in features.items() if isinstance(kind, datasets.Audio)]
    renamed = {audio[0]: "audio"} if len(audio) == 1 else {}
    if isinstance(data, datasets.Dataset):
        data = data.with_format("arrow")
        id = roles_of(tuple(features)).get("id")
        if audio and id and len(data.select_columns(id)[:].column(0).unique()) < len(data):
            # FLEURS numbers its sentences, and has several speakers read each.
            log.info(f"{name}: '{id}' has repeated values, so rows are named by position instead.")
            data = data.remove_columns(id)
    for batch in data.with_format("arrow").iter(batch_size=16):
        for cells in zip(*batch.columns, strict=True):
            row = dict(zip(batch.column_names, map(_from_arrow, cells), strict=True))
            for key, names in labels.items():
                row[key] = None if row[key] in (None, -1) else names[row[key]]
            yield row | {new: row[old] for old, new in renamed.items()}


def _from_arrow(cell: pa.Scalar) -> Any:
    """Samples become an array at once. As a list of Python floats they would take far longer."""
    if isinstance(cell, pa.ExtensionScalar) and cell.is_valid:
        return _from_arrow(cell.value)
    if isinstance(cell, pa.StructScalar) and cell.is_valid:
        return {key: _from_arrow(value) for key, value in cell.items()}
    if not (isinstance(cell, pa.ListScalar) and cell.is_valid):
        return cell.as_py()
    if pa.types.is_nested(cell.values.type):
        return [_from_arrow(part) for part in cell.values]
    samples = cell.values.to_numpy(zero_copy_only=False)
    return samples.tolist() if samples.dtype == np.int64 else samples  # It was a list of Python's integers.
