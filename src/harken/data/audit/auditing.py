"""The steps of an audit: list the rows, measure their clips, judge the results."""

import time
from dataclasses import dataclass
from pathlib import Path

from harken.data import formats
from harken.data.audit.cache import AuditCache
from harken.data.audit.cautions import cautions
from harken.data.audit.listing import list_rows
from harken.data.audit.measuring import measure_rows
from harken.data.audit.rules import judge
from harken.data.corpus import Corpus
from harken.data.formats import ReadOptions
from harken.data.utterance import Problem


@dataclass(frozen=True)
class Audit:
    """Every row that was read is either in `corpus` or in `problems`, and both keep the corpus's order."""

    corpus: Corpus
    problems: list[Problem]
    warnings: list[str]
    unusable_seconds: float
    """A lower bound: measured where the clip could be read, else as stated, else 0."""


def audit(path: Path, options: ReadOptions = ReadOptions(), *, quick: bool = False) -> Audit:  # noqa: B008
    """Decode every clip, or with `quick` every header. Only what has changed since the last audit is read."""
    cache = AuditCache(path, options, quick=quick)
    with cache.locked():
        rows = cache.load()
        if rows is None or not cache.is_current(rows):
            started_ns = time.time_ns()
            reading = formats.read(path, options)
            table = measure_rows(list_rows(reading.rows), rows.table if rows else None, quick=quick)
            rows = cache.save(table, reading.notes, reading.depends_on, started_ns)
    corpus, problems, unusable_seconds = judge(rows)
    return Audit(corpus, problems, [*cache.notes(rows), *cautions(corpus)], unusable_seconds)
