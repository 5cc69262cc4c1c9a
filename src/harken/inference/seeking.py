"""Moves through a passage a window at a time, by the times of the words that a decoder writes for each.

Given a long window, a decoder may cut a word at its end, pass over a sentence, stop early or loop.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import regex

from harken.audio.splitting import heard_part, split_at_pauses
from harken.decoding.search import Hypothesis, NBest
from harken.inference.transcription import Chunk
from harken.text.writing import is_unspaced

_LEAST_WINDOW_SHARE = 0.25
_PAUSE_SECONDS = 0.1  # With less than this after it, a window's last word may have been cut.
_HOLE_SECONDS = 3.0  # So much sound with no word may be speech that the decoder passed over.
_HOLE_CONFIDENCE = 0.5  # It may as well be music, for which a decoder invents a text that it is unsure of.
_REACH_SECONDS = 0.4
_SPOKEN = regex.compile(r"[\w\ufffd]")  # A token may hold part of a character.


class _Gap(NamedTuple):
    """Samples with no word, and the number of tokens before them."""

    num_tokens: int
    start: int
    stop: int


class Passage:
    def __init__(
        self, samples: np.ndarray, rate: int, window: int, frame_seconds: float, pieces: Sequence[str]
    ) -> None:
        self.rest, self.chunks = samples, list[Chunk]()
        """What is yet to be heard, and what was found before it."""
        self._rate, self._frame_length, self._pieces = rate, round(frame_seconds * rate), pieces
        self._full_window = self._window = window
        self._hole = 0
        """The length of a hole at the start of `rest`, which is to be heard alone."""

    def next_window(self) -> np.ndarray:
        if self._hole:
            return self.rest[: self._hole]
        return next(split_at_pauses([self.rest], self._rate, self._window))

    def take(self, window: np.ndarray, hypotheses: NBest) -> None:
        """Keep as much of a window's text as is sure, which may be none of it."""
        best, least = hypotheses[0], round(_LEAST_WINDOW_SHARE * self._full_window)
        was_hole, self._hole = bool(self._hole), 0
        is_last, gaps = was_hole or len(window) == len(self.rest), list(self._gaps(window, best))
        holes = [gap for gap in gaps if gap.stop - gap.start > _HOLE_SECONDS * self._rate]
        if was_hole and (best.flags or (best.confidence or 1) < _HOLE_CONFIDENCE):
            self._keep([Hypothesis((), 0.0, language=best.language)], len(window))
        elif best.flags and len(window) > least:
            self._window = max(len(window) // 2, least)
        elif best.flags or not gaps:
            self._keep(hypotheses, len(window))
        elif holes and not holes[0].num_tokens and not was_hole:
            self._hole = self._quietest(
                window, holes[0].stop - round(_REACH_SECONDS * self._rate), holes[0].stop
            )
        elif hole := next((gap for gap in holes if gap.num_tokens), None):
            cut = self._keep_until(hole, window, hypotheses)
            self._hole = len(window) - cut if was_hole or (is_last and hole is gaps[-1]) else 0
        elif is_last or not (late := [gap for gap in gaps if gap.start > len(window) // 2]):
            self._keep(hypotheses, len(window))
        elif len(window) - gaps[-1].start >= _PAUSE_SECONDS * self._rate:
            self._keep_until(gaps[-1], window, hypotheses)
        else:
            widest = max(late[-2::-1] or late, key=lambda gap: gap.stop - gap.start)
            self._keep_until(widest, window, hypotheses)

    def _gaps(self, window: np.ndarray, found: Hypothesis) -> Iterator[_Gap]:
        """Before the first word, between words, and after the last. A text with no word has none."""
        heard = heard_part(window, self._rate)
        opening: int | None = 0  # The first token of a word of which nothing has yet been spoken.
        end = None
        for index, (token, span) in enumerate(zip(found.tokens, found.spans, strict=True)):
            piece = self._pieces[token]
            if opening is None and piece and (piece[0] == " " or is_unspaced(piece[0])):
                opening = index
            if _SPOKEN.search(piece):
                if opening is not None:
                    yield _Gap(opening, end or heard.start, span.start * self._frame_length)
                opening, end = None, min(max(span.stop, 1) * self._frame_length, len(window))
        if end:
            yield _Gap(len(found.tokens), end, heard.stop)

    def _keep_until(self, gap: _Gap, window: np.ndarray, hypotheses: NBest) -> int:
        if (count := gap.num_tokens) < len((best := hypotheses[0]).tokens):
            # The other hypotheses have no times to cut them by.
            hypotheses = [replace(best, tokens=best.tokens[:count], spans=best.spans[:count])]
        self._keep(hypotheses, cut := self._quietest(window, gap.start, gap.stop))
        return cut

    def _keep(self, hypotheses: NBest, length: int) -> None:
        self.chunks.append(Chunk(length / self._rate, hypotheses))
        self.rest = self.rest[length:]
        if not hypotheses[0].flags:
            self._window = self._full_window

    def _quietest(self, window: np.ndarray, start: int, stop: int) -> int:
        """The quietest frame soon after `start`."""
        size = self._frame_length
        if (count := min(stop - start, round(_REACH_SECONDS * self._rate)) // size) < 1:
            return start
        energy = np.square(window[start : start + count * size]).reshape(count, -1).sum(1)
        return start + size * int(energy.argmin())
