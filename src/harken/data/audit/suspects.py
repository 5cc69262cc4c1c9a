"""The label audit: how badly a row's text disagrees with what a model hears, and in what way."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, Self

from rapidfuzz.distance import Levenshtein

from harken.data.utterance import Utterance

_MISHEARD = 0.3  # What a changed letter counts for, beside one that is missing or added. Models misspell.
_LETTERS_A_DIGIT = 8  # One side may have a number in digits, and the other in words.
_OTHER_TEXT = 0.6  # The share of the words that are wrong in a text that belongs to another clip.

Reason = Literal["other_text", "words_missing", "words_added", "words_differ", "agrees"]


@dataclass(frozen=True)
class Suspect:
    file: str
    line: int
    id: str
    score: float
    """About the number of letters in the worst run of words that differ. Under 1, the model only doubts."""
    reason: Reason
    """`words_missing` are spoken and not in the text, and `words_added` the reverse."""
    heard: str
    text: str
    row: Utterance = field(repr=False)

    @classmethod
    def of(cls, row: Utterance, heard: str, words: tuple[list[str], list[str]], doubt: float) -> Self:
        """`words` are those of the text and of `heard`, normalised. `doubt` is from 0 to 1."""
        runs = [run for run in _runs_that_differ(*words) if run[0] != run[1]]
        score = math.hypot(*(_cost(*run) for run in runs)) + doubt
        return cls(row.file, row.line, row.id, round(score, 3), _reason(*words, runs), heard, row.text, row)

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "row"}

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason.replace('_', ' ')} ({self.score:.1f})"


def _runs_that_differ(written: Sequence[str], heard: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The letters on each side. Without spaces, "to night" beside "tonight" costs nothing."""
    for same, group in groupby(Levenshtein.opcodes(written, heard), key=lambda span: span.tag == "equal"):
        if not same:
            first, last = (spans := list(group))[0], spans[-1]
            yield (
                "".join(written[first.src_start : last.src_end]),
                "".join(heard[first.dest_start : last.dest_end]),
            )


def _cost(written: str, heard: str) -> float:
    surplus = abs(len(written) - len(heard))
    spelt_out = min(surplus, _LETTERS_A_DIGIT * _digits(written, heard))
    return surplus - spelt_out + _MISHEARD * (Levenshtein.distance(written, heard) - surplus)


def _digits(written: str, heard: str) -> int:
    """Those of the shorter side."""
    return sum(map(str.isdecimal, written if len(written) < len(heard) else heard))


def _reason(written: Sequence[str], heard: Sequence[str], runs: list[tuple[str, str]]) -> Reason:
    if not runs:
        return "agrees"
    shared = sum(block.size for block in Levenshtein.opcodes(written, heard).as_matching_blocks())
    if written and heard and shared <= (1 - _OTHER_TEXT) * min(len(written), len(heard)):
        return "other_text"
    worst = max(runs, key=lambda run: _cost(*run))
    if _digits(*worst):
        return "words_differ"
    in_text, in_audio = map(len, worst)
    if in_audio > 2 * in_text:
        return "words_missing"
    return "words_added" if in_text > 2 * in_audio else "words_differ"
