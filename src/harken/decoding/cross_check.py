"""Holds a decoder's text against what a CTC head heard, letter by letter, so their vocabularies may differ.

That gives the decoder's tokens their times, and shows when it stops early or invents.
"""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Self

import numpy as np
from rapidfuzz.distance import Levenshtein

from harken.decoding.search import Span

# A text may differ from CTC's by a few respelled words, and still be right.
_SLACK_LETTERS, _LENGTH_SHARE, _EDIT_SHARE = 16, 0.25, 0.6
_LETTERS_A_DIGIT = 7  # A head spells out the numbers that a decoder may write in digits.


class Heard:
    """CTC's greedy text, and the frames of each of its letters."""

    def __init__(self, pieces: Sequence[str], spans: Sequence[Span], num_frames: int) -> None:
        self.text, self._num_frames = "".join(pieces), num_frames
        self.confidence = min((span.probability for span in spans), default=None)
        self._letters = "".join(map(letters_of, pieces))
        self._spans = [span for piece, span in zip(pieces, spans, strict=True) for _ in letters_of(piece)]

    @classmethod
    def of(cls, log_probs: np.ndarray, pieces: Sequence[str]) -> Self:
        """`log_probs` is (frames, classes), with the blank last."""
        path, best = log_probs.argmax(1), np.exp(log_probs.max(1))
        starts = np.flatnonzero(np.diff(path, prepend=-1)).tolist()
        runs = [
            (a, b) for a, b in zip(starts, [*starts[1:], len(path)], strict=False) if path[a] < len(pieces)
        ]
        spans = [Span(start, stop, float(best[start:stop].max())) for start, stop in runs]
        return cls([pieces[path[start]] for start, _ in runs], spans, len(path))

    def fault(self, text: str) -> str | None:
        """`incomplete` or `invented`, if `text` is far from what was heard."""
        written, heard = letters_of(text), self._letters
        surplus, slack = len(written) - len(heard), max(_SLACK_LETTERS, _LENGTH_SHARE * len(heard))
        spelled = _LETTERS_A_DIGIT * sum(map(str.isdigit, written))
        if -surplus > slack + spelled:
            return "incomplete"
        is_other = Levenshtein.distance(written, heard) > max(slack, _EDIT_SHARE * len(heard)) + spelled
        return "invented" if surplus > slack or is_other else None

    def spans(self, pieces: Sequence[str]) -> tuple[Span, ...]:
        """One for each of a decoder's pieces. A letter that was not heard has a probability of 0."""
        spellings = list(map(letters_of, pieces))
        by_letter, spans = iter(self._letter_spans("".join(spellings))), list[Span]()
        for spelling in spellings:
            if own := [next(by_letter) for _ in spelling]:
                spans.append(Span(own[0].start, own[-1].stop, min(span.probability for span in own)))
            else:  # A mark or a space.
                spans.append(spans[-1] if spans else (self._spans or [Span(0, self._num_frames, 0.0)])[0])
        return tuple(spans)

    def _letter_spans(self, written: str) -> list[Span]:
        if not self._spans:
            return [Span(0, self._num_frames, 0.0)] * len(written)
        spans, edits = list[Span](), Levenshtein.opcodes(written, self._letters).as_list()
        for _, group in groupby(edits, key=lambda edit: edit[0] == "equal"):
            run = list(group)
            own, heard = written[run[0][1] : run[-1][2]], self._spans[run[0][3] : run[-1][4]]
            if len(heard) > len(own) and any(map(str.isdigit, own)):  # Digits share the time of their words.
                edges = [index * len(heard) // len(own) for index in range(len(own) + 1)]
                spans += (Span(heard[a].start, heard[b - 1].stop, 0.0) for a, b in pairwise(edges))
                continue
            for tag, start, stop, first, _ in run:
                for offset in range(stop - start):
                    span = self._spans[max(0, first - 1) if tag == "delete" else first + offset]
                    spans.append(span if tag == "equal" else span._replace(probability=0.0))
        return spans


def letters_of(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))
