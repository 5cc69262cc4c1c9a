"""Gathers a reader's rows, good and bad, into one table, and decodes their clips in parallel."""

import hashlib
import json
import math
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harken.audio.reading import AudioError, open_clip
from harken.audio.source import Source
from harken.console import progress_bar
from harken.data.corpus import SOURCE_COLUMNS, TEXT, UTTERANCE_COLUMNS, python_values
from harken.data.reading import Rows
from harken.data.utterance import Problem, Utterance, escaped
from harken.errors import HarkenError

PROBLEM_COLUMNS = ["file", "line", "id", "reason", "message"]
_SCHEMA = pa.schema(UTTERANCE_COLUMNS | SOURCE_COLUMNS | {"reason": TEXT, "message": TEXT})
_FULL_SCALE = 0.99
"""Just under the largest 8-bit sample, 127/128."""
_BATCH_ROWS = 16_384
_MAX_CLIPS_PER_TASK = 64
_MAX_PROCESSES, _MAX_THREADS = 32, 8
_CLIPS_WORTH_A_FORK = 2000


class Measurement(NamedTuple):
    num_samples: int
    sample_rate: int
    width: int
    """Channels mixed down, or the dimensions of features."""
    digest: int
    """A hash of the decoded clip, or in a quick audit of its place."""
    peak: float = math.nan
    clipped: float = math.nan
    """The share of samples at full scale."""
    oddities: int = 0
    """The bits of `Oddity`."""


_MEASUREMENT = np.dtype({"names": Measurement._fields, "formats": ["i8", "i8", "i8", "u8", "f4", "f4", "u1"]})


def list_rows(rows: Rows, advance: Callable[[float], None]) -> pa.Table:
    """A row that the reader refused has a `reason` and a `message`, and no source."""
    rows, batches = _numbering_repeats(rows), []
    while batch := list(islice(rows, _BATCH_ROWS)):
        try:
            batches.append(pa.RecordBatch.from_pylist(list(map(_record, batch)), _SCHEMA))
        except UnicodeError:
            batches.append(pa.RecordBatch.from_pylist(list(map(_storable, batch)), _SCHEMA))
        advance(len(batch))
    return pa.Table.from_batches(batches, _SCHEMA)


def _numbering_repeats(rows: Rows) -> Rows:
    """A row without an id is named after its file. Listing a clip again is then no clash of ids."""
    counts: dict[int, int] = {}
    for row in rows:
        if isinstance(row, Utterance) and os.path.basename(row.source.path) in row.id:  # noqa: PTH119
            key = hash((row.id, row.source.path))
            counts[key] = count = counts.get(key, 0) + 1
            if count > 1:
                row = replace(row, id=f"{row.id}~{count}")
        yield row


def _record(row: Utterance | Problem) -> dict[str, Any]:
    if isinstance(row, Problem):
        return {name: getattr(row, name) for name in PROBLEM_COLUMNS}
    record = {name: getattr(row, name) for name in UTTERANCE_COLUMNS}
    record["fields"] = json.dumps(row.fields) if row.fields else None
    return record | {name: getattr(row.source, name) for name in SOURCE_COLUMNS}


def _storable(row: Utterance | Problem) -> dict[str, Any]:
    """The record, or a problem if it holds a lone surrogate, which comes from JSON or a file name."""
    for name, value in _record(row).items():
        if isinstance(row, Utterance) and isinstance(value, str) and escaped(value) != value:
            fault = f"The {name} {value[:200]!a} is not valid Unicode. Save or rename it in UTF-8."
            row = row.problem("invalid_unicode", fault)
    return {key: escaped(value) if isinstance(value, str) else value for key, value in _record(row).items()}


def row_keys(table: pa.Table) -> np.ndarray:
    """A number per row, which stays the same as long as its source and that file's content do."""
    places = zip(*(python_values(table[name]) for name in (*SOURCE_COLUMNS, "stamp")), strict=True)
    return np.fromiter(map(_hash, places), np.uint64, len(table))


def measure_rows(table: pa.Table, earlier: pa.Table | None, quick: bool) -> pa.Table:
    """Add a column for each field of `Measurement`, and a reason to each row whose clip cannot be read."""
    results = np.zeros(len(table), _MEASUREMENT)
    pending = table["reason"].is_null().to_numpy()
    if earlier is not None:
        pending = pending & ~_reuse(earlier, table["key"].to_numpy(), results)
    # A file's segments go together, since a remote one may not stay in the cache between them.
    files, rows = table["path"].fill_null("").combine_chunks().dictionary_encode(), np.flatnonzero(pending)
    rows = rows[np.argsort(files.indices.to_numpy()[rows], kind="stable")]
    failures = _measure_pending(table, rows, results, quick)

    failed = pa.array(np.isin(np.arange(len(table)), list(failures)))
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name in ("reason", "message"):
        values = pa.array([getattr(error, name) for error in failures.values()], TEXT)
        columns[name] = pc.replace_with_mask(table[name].combine_chunks(), failed, values)
    return pa.table(columns | {name: results[name].copy() for name in Measurement._fields})


def _hash(values: tuple[object, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest())


def _reuse(earlier: pa.Table, keys: np.ndarray, results: np.ndarray) -> np.ndarray:
    """Copy the measurements of unchanged clips into `results`, and return a mask of those rows."""
    measured = earlier.select(["key", *Measurement._fields]).filter(earlier["reason"].is_null())
    matches = pc.index_in(pa.array(keys), value_set=measured["key"].combine_chunks())
    found = matches.is_valid().to_numpy(zero_copy_only=False)
    for name in Measurement._fields:
        results[name][found] = measured[name].take(matches.drop_null()).to_numpy()
    return found


def _measure_pending(
    table: pa.Table, pending: np.ndarray, results: np.ndarray, quick: bool
) -> dict[int, AudioError]:
    """Fill in `results` at the rows `pending`, and return the failures in order of rows."""
    failures = {}
    sources = python_values(table.select(list(SOURCE_COLUMNS)).take(pending))
    task_size = min(_MAX_CLIPS_PER_TASK, 1 + len(pending) // 256)
    title = "Checking headers" if quick else "Checking audio"
    with _worker_pool(len(pending)) as pool, progress_bar(title, len(pending)) as advance:
        # `map` submits all that it is given at once, so it gets one batch at a time.
        batches = iter(lambda: [Source(**row) for row in islice(sources, _BATCH_ROWS)], [])
        outcomes = (pool.map(partial(_measure, quick=quick), batch, chunksize=task_size) for batch in batches)
        for index, outcome in zip(map(int, pending), chain.from_iterable(outcomes), strict=True):
            if isinstance(outcome, AudioError):
                failures[index] = outcome
            else:
                results[index] = outcome
            advance(1)
    return dict(sorted(failures.items()))


def _measure(source: Source, quick: bool) -> Measurement | AudioError:
    try:
        with open_clip(source) as clip:
            if quick:
                length = clip.stated_length or sum(map(len, clip.blocks))
                place = os.path.realpath(source.path), source.member, source.offset or 0.0, source.channel
                return Measurement(
                    length, clip.rate, clip.width, _hash((*place, length)), oddities=clip.oddities.value
                )
            content = hashlib.sha256(str(clip.rate).encode())
            length, peak, clipped = 0, 0.0, 0
            for block in clip.blocks:
                content.update(block.data)
                length += len(block)
                peak = max(peak, float(block.max()), -float(block.min()))
                if peak >= _FULL_SCALE:
                    clipped += int(np.count_nonzero(np.abs(block) >= _FULL_SCALE))
    except AudioError as error:
        return AudioError(error.reason, error.message)  # Without the samples in its traceback.
    digest = int.from_bytes(content.digest()[:8])
    return Measurement(length, clip.rate, clip.width, digest, peak, clipped / length, clip.oddities.value)


@contextmanager
def _worker_pool(num_clips: int) -> Iterator[Executor]:
    """Threads for a small job. The interpreter lock limits those, so a large job gets forked processes.

    Never spawned ones: they import the user's script again, and with it torch.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if can_fork and cores > 1 and num_clips >= _CLIPS_WORTH_A_FORK:
        forking = multiprocessing.get_context("fork")
        pool: Executor = ProcessPoolExecutor(min(cores, _MAX_PROCESSES), forking, _follow_parent)
        # The first task forks every worker, which must happen before the progress bar starts its thread.
        # Python also warns of the idle threads of NumPy and Arrow, but the workers need none of their locks.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pool.submit(int)
    else:
        pool = ThreadPoolExecutor(min(cores, _MAX_THREADS))
    try:
        yield pool
    except BrokenExecutor:
        raise HarkenError(
            "A process that was checking audio died, either for lack of memory or in a decoder. "
            "Free some memory, or check the corpus in parts to find the file."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does: an orphan would hold the cache's lock for ever."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
