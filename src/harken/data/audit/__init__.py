"""Reads every row and clip of a corpus once, before training, and says which cannot be used and why."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from harken.audio.urls import location_of
from harken.console import progress_bar
from harken.data.audit.cache import measured_rows
from harken.data.audit.rules import judge, warnings_about
from harken.data.corpus import Corpus
from harken.data.reading import ReadOptions
from harken.data.utterance import Problem, Utterance

_TOUCH_SECONDS = 0.01  # Segments that only meet may overlap by their rounding.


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
    rows, notes = measured_rows(path, options, quick)
    with progress_bar(f"Checking the rows of {location_of(path)}", None):
        corpus, problems, unusable_seconds = judge(rows)
        return Audit(corpus, problems, [*notes, *warnings_about(corpus)], unusable_seconds)


@dataclass(frozen=True)
class Overlap:
    audio: list[tuple[Utterance, Utterance]]
    """Each row of the second corpus whose audio is in the first, after the earliest row that has it there."""
    speakers: list[str]


def overlap(a: Corpus, b: Corpus) -> Overlap:
    """What two corpora share. Audio is compared by its samples, so a renamed or lossless copy is found.

    Digital silence does not count. After quick audits, only the same clip of the same file is found.
    """
    digests, firsts = np.unique(a.array("digest"), return_index=True)
    in_b = np.flatnonzero(np.isin(b.array("digest"), digests) & (b.array("peak") != 0))
    in_a = firsts[np.searchsorted(digests, b.array("digest")[in_b])]
    return Overlap(
        audio=list(zip(a.select(in_a), b.select(in_b), strict=True)),
        speakers=sorted(set(a.speakers) & set(b.speakers)),
    )


def shares_sound(corpus: Corpus, other: Corpus) -> np.ndarray:
    """Whether each row is a copy of one of `other`, or holds some of the same stretch of a recording."""
    shares = np.isin(corpus.array("digest"), other.array("digest")) & (corpus.array("peak") != 0)
    spans: dict[tuple[str, str | None], list[tuple[float, float]]] = defaultdict(list)
    for recording, span in _stretches(other):
        spans[recording].append(span)
    names = (pc.replace_substring_regex(each.column("path"), ".*/", "") for each in (corpus, other))
    alike = np.flatnonzero(pc.is_in(*names).to_numpy())
    for row, (recording, (start, end)) in zip(alike, _stretches(corpus.select(alike)), strict=True):
        shares[row] |= any(min(end, b) - max(start, a) > _TOUCH_SECONDS for a, b in spans.get(recording, ()))
    return np.asarray(shares)


def _stretches(corpus: Corpus) -> Iterator[tuple[tuple[str, str | None], tuple[float, float]]]:
    real_path = lru_cache(os.path.realpath)
    for row, seconds in zip(corpus, corpus.seconds.tolist(), strict=True):
        start = row.source.offset or 0.0
        yield (real_path(row.source.path), row.source.member), (start, start + seconds)
