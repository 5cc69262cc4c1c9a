"""Keeps a corpus's measured rows between runs. A cache that cannot be used only costs time."""

import functools
import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock, Timeout

from harken.audio import remote, remote_cache
from harken.audio.source import Source
from harken.audio.urls import URL_START, is_url, location_of
from harken.console import progress_bar
from harken.data import discovery
from harken.data.audit.measuring import list_rows, measure_rows, row_keys
from harken.data.corpus import MappedTable, python_values
from harken.data.mirror import locate
from harken.data.reading import Reading, ReadOptions
from harken.data.utterance import Problem, Utterance
from harken.files import cache_folder

log = logging.getLogger(__name__)

_TRANSIENT_REASONS = {"command_failed", "inaccessible_audio"}
"""These can be mended without touching a file of the corpus, so they are tried again each time."""


def measured_rows(corpus: Path, options: ReadOptions, quick: bool) -> tuple[MappedTable, list[str]]:
    """Every row with its measurements, and what the reader had to say about the corpus."""
    remote.forget()
    name, corpus = location_of(corpus), locate(corpus)
    file = cache_folder().absolute() / "audits" / f"{_digest(str(corpus), options, quick)}.rows"
    with _locked(file, name):
        with progress_bar(f"Looking for changes in {name}", None):
            cached = MappedTable.load(file)
            if cached and (cached.table.schema.metadata or {}).get(b"code") != _code_digest().encode():
                cached = None
            if cached and _is_current(cached.table, corpus):
                return cached, json.loads(cached.table.schema.metadata[b"notes"])

        started_ns = time.time_ns()
        with progress_bar(f"Reading {name}", None):
            reading = discovery.read(corpus, options, warn=False)  # The notes are among the warnings.
        tables: list[pa.Table] = []
        for _, rows in groupby(reading.rows, _Stretches()):
            with progress_bar(f"Reading {name}", None, completed=sum(map(len, tables))) as advance:
                table = list_rows(rows, advance)
                advance(0, "looking at their files")
                # Stamps come first, so that a file that changes while it is read is read again next time.
                table = table.append_column("stamp", pa.array(_source_stamps(table)))
                table = table.append_column("key", pa.array(row_keys(table)))
            tables.append(measure_rows(table, cached.table if cached else None, quick))
        with progress_bar(f"Saving the check of {name}", None):
            return _save(pa.concat_tables(tables), file, corpus, reading, started_ns), reading.notes


class _Stretches:
    """Numbers the rows, so that a remote archive is measured while the cache has its copy."""

    def __init__(self) -> None:
        self._url, self._bytes, self._number = "", 0, 0

    def __call__(self, row: Utterance | Problem) -> int:
        if isinstance(row, Utterance) and row.source.storage == "bytes" and is_url(url := row.source.path):
            remote_cache.mark_used(url)
            if url != self._url:
                size = remote.status(url).size or 0
                self._url, self._bytes = url, self._bytes + size
                if self._bytes > remote_cache.limit_bytes() / 2:
                    self._bytes, self._number = size, self._number + 1
        return self._number


def _save(table: pa.Table, file: Path, corpus: Path, reading: Reading, started_ns: int) -> MappedTable:
    inputs = list(dict.fromkeys(map(str, reading.depends_on)))
    metadata = {"code": _code_digest(), "notes": json.dumps(reading.notes), "inputs": json.dumps(inputs)}
    state = _state(corpus, inputs)
    if not any(_changed_since(Path(path), started_ns) for path in inputs):
        metadata["state"] = state
    table = table.replace_schema_metadata(metadata)
    try:
        return MappedTable.save(table, file)
    except OSError as error:
        log.warning(
            f"The check of {location_of(corpus)} cannot be cached in {file.parent} "
            f"({error.strerror or error}), so it will be repeated. "
            "Set HARKEN_CACHE to a writable folder with room."
        )
        return MappedTable(table)


@contextmanager
def _locked(file: Path, corpus: str) -> Iterator[None]:
    """Let one of several ranks do the work, while the others wait for its result."""
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # A read-only folder, or one without locks.
            file.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(file.with_suffix(".lock"))
            try:
                held.enter_context(lock.acquire(timeout=5))
            except Timeout:
                log.info(f"Waiting for another process that is checking {corpus}.")
                held.enter_context(lock)
        yield


def _is_current(table: pa.Table, corpus: Path) -> bool:
    metadata = table.schema.metadata
    return (
        metadata.get(b"state") == _state(corpus, json.loads(metadata[b"inputs"])).encode()
        and _TRANSIENT_REASONS.isdisjoint(table["reason"].unique().to_pylist())
        and np.array_equal(_source_stamps(table), table["stamp"].to_numpy())
    )


def _state(corpus: Path, inputs: list[str]) -> str:
    # The working folder counts, because relative audio paths may start there.
    return _digest(corpus, Path.cwd(), [_file_stamp(path) for path in (str(corpus), *inputs)])


def _changed_since(path: Path, moment_ns: int) -> bool:
    """Whether a manifest was edited during the audit, so that the rows may be those of its old content."""
    try:
        return moment_ns < path.stat().st_ctime_ns <= time.time_ns()
    except (OSError, ValueError):
        return False


def _file_stamp(path: str) -> int:
    """A number that changes when the file does. `ctime` shows permissions, and copies with the old date."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a million Path objects would cost more than the calls.
    except (OSError, ValueError):
        return 0
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def source_stamp(source: Source) -> int:
    """The stamp of the file that holds a clip. A remote one's is 0, which costs no request."""
    return (
        _command_stamp(source.path, source.member)
        if source.storage == "command"
        else _file_stamp(source.path)
    )


def _source_stamps(table: pa.Table) -> np.ndarray:
    """`source_stamp` for each row, with one `stat` for each file."""
    paths = table["path"].fill_null("").combine_chunks().dictionary_encode()
    distinct = np.fromiter(map(_file_stamp, python_values(paths.dictionary)), np.int64, len(paths.dictionary))
    is_remote = pc.match_substring_regex(paths.dictionary, URL_START)
    urls = paths.dictionary.filter(is_remote).to_pylist()
    distinct[is_remote.to_numpy(zero_copy_only=False)] = remote.versions(urls)
    stamps = distinct[paths.indices.to_numpy()]
    is_command = pc.equal(table["storage"], "command").fill_null(False)
    commands = python_values(table.select(["path", "member"]).filter(is_command))
    stamps[is_command.to_numpy()] = [_command_stamp(row["path"], row["member"]) for row in commands]
    return stamps


def _command_stamp(folder: str, command: str) -> int:
    """What a command reads cannot be known, so take each of its words that names a file."""
    words = ("".join(groups) for groups in re.findall(r"""'([^']*)'|"([^"]*)"|([^\s'"|<>;=]+)""", command))
    paths = (os.path.join(folder, word) for word in words)  # noqa: PTH118
    return hash(tuple(_file_stamp(path) for path in paths if os.path.isfile(path)))  # noqa: PTH113


@functools.cache
def _code_digest() -> str:
    """A hash of the source that reads and measures rows, which unlike a version cannot be left as it was."""
    return _digest([file.read_bytes() for file in source_files()])


def source_files() -> list[Path]:
    package = Path(__file__).parents[2]
    patterns = (
        "*.py",
        "audio/**/*.py",
        "data/**/*.py",
        "text/normalizers.py",
        "text/writing.py",
        "text/timeline.py",
    )
    return sorted(file for pattern in patterns for file in package.glob(pattern))


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
