"""Stretches of text with times, and how they are joined into utterances of a length that trains."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import regex

from harken.data import timelines
from harken.data.utterance import Utterance
from harken.text.normalizers import TAG
from harken.text.writing import collapse_spaces, join_texts

_MOST_GAP_SECONDS = 0.5  # A longer one may hold words that the text leaves out.
_MOST_DISORDER_SECONDS = 3.0
_LEAST_OVERLAP_SECONDS = 0.2
_MOST_CONTEXT_SECONDS = 60.0
_SENTENCE_END = regex.compile(r"\p{STerm}[\p{Pe}\p{Pf}\"']*$")
_TAG = regex.compile(rf"(?<!\w)(?:{TAG})(?!\w)")


@dataclass(frozen=True, slots=True)
class Cue:
    start: float
    end: float
    text: str
    """Without markup. A cue with no words, such as one for music, only keeps its neighbours apart."""
    line: int
    speaker: str | None = None
    channel: int | None = None
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def has_words(self) -> bool:
        return any(map(str.isalnum, self.text))


@dataclass(frozen=True, slots=True)
class CuedUtterance(Utterance):
    """One that was made of cues. Their times may be loose, and an aligner mends them."""

    recording: str = ""
    cues: tuple[Cue, ...] = ()


def without_tags(text: str) -> str:
    return collapse_spaces(_TAG.sub(" ", text))


def in_order(cues: Sequence[Cue]) -> list[Cue]:
    """As written, which is the order of the words even where times are loose, unless they are far off it."""
    is_ordered = all(b.start > a.start - _MOST_DISORDER_SECONDS for a, b in pairwise(cues))
    return list(cues) if is_ordered else sorted(cues, key=lambda cue: cue.start)


def joined(cues: Sequence[Cue], max_seconds: float) -> Iterator[Sequence[Cue]]:
    """Runs of one speaker's cues that follow closely, and last up to `max_seconds` or are a single cue."""
    run: list[Cue] = []
    for cue in cues:
        if run and not (cue.has_words and _continues(run[-1], cue)):
            yield from _divided(run, max_seconds)
            run = []
        if cue.has_words:
            run.append(cue)
    yield from _divided(run, max_seconds)


def _continues(last: Cue, cue: Cue) -> bool:
    is_same_voice = (last.speaker, last.channel, last.fields) == (cue.speaker, cue.channel, cue.fields)
    return is_same_voice and cue.start - last.end <= _MOST_GAP_SECONDS + 1e-6


def _divided(run: Sequence[Cue], max_seconds: float) -> Iterator[Sequence[Cue]]:
    """Cuts at the end of a sentence if it can, and otherwise at the widest gap."""

    def merit(index: int) -> tuple[bool, float, int]:
        before = run[index - 1]
        return bool(_SENTENCE_END.search(before.text)), round(run[index].start - before.end, 1), index

    first = 0
    while first < len(run):
        stop = first + 1
        while stop < len(run) and max_seconds and run[stop].end - run[first].start <= max_seconds:
            stop += 1
        if stop < len(run):
            stop = max(range(first + 1 + (stop - first) // 3, stop + 1), key=merit)
        yield run[first:stop]
        first = stop


def timeline_of(run: Sequence[Cue], earlier: Sequence[Cue], start: float, duration: float) -> str:
    """For the row of `run`, which comes after that of `earlier` in its file."""

    def share(time: float) -> float:
        return round(min((time - start) / duration, 1.0), 4)

    before = [cue.text for cue in earlier if 0 < start - cue.start <= _MOST_CONTEXT_SECONDS]
    return timelines.write([(share(cue.start), share(cue.end), cue.text) for cue in run], join_texts(before))


def overlapped(cues: Sequence[Cue]) -> set[Cue]:
    """Those during which another speaker talks on the same channel."""
    found: set[Cue] = set()
    talking: list[Cue] = []
    for cue in sorted((cue for cue in cues if cue.speaker and cue.has_words), key=lambda cue: cue.start):
        talking = [other for other in talking if other.end - cue.start > _LEAST_OVERLAP_SECONDS]
        if others := [it for it in talking if it.speaker != cue.speaker and it.channel == cue.channel]:
            found |= {cue, *others}
        talking.append(cue)
    return found
