"""Timed text whose times may be loose. A recording's cues are aligned as one text, and cut anew.

The cues' own times say only which part of the recording to hear, so an offset or a drift does no harm.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, groupby, islice

import numpy as np

from harken.data.formats.timed.cues import CuedUtterance
from harken.data.loading.clips import InputFormat
from harken.data.utterance import Problem, Utterance
from harken.inference.segments import Interval, cut
from harken.inference.transcription import Word
from harken.text.writing import join_texts, split_units

_MOST_OFFSET_SECONDS = 60.0
_LEAST_CONFIDENCE = 0.4
"""Of a cue that is said, as a share of the recording's median, which tells how well the model hears."""


class Cues:
    """Those of one channel of a recording."""

    def __init__(self, rows: Sequence[CuedUtterance]) -> None:
        first, cues = rows[0], [cue for row in rows for cue in row.cues]
        self.id = first.recording + ("" if first.source.channel is None else f"#{first.source.channel}")
        self.file, self.line = first.file, first.line
        self._source = replace(first.source, offset=None, duration=None)
        self._texts = [(row, cue.text) for row in rows for cue in row.cues]
        self._start = max(0.0, min(cue.start for cue in cues) // 1 - _MOST_OFFSET_SECONDS)
        self._end = max(cue.end for cue in cues) + _MOST_OFFSET_SECONDS

    @property
    def words(self) -> list[str]:
        return [word for _, text in self._texts for word in split_units(text)]

    def blocks(self, wanted: InputFormat) -> Iterator[np.ndarray]:
        left = (self._end - self._start) * wanted.sample_rate
        for block in wanted.blocks(replace(self._source, offset=self._start or None)):
            yield block
            if (left := left - len(block)) < 0:
                return

    def remove_unheard(self, words: Iterable[Word]) -> list[str]:
        """Gives the cues that it removes. One that the model cannot write at all is kept."""
        words = iter(words)
        by_cue = (
            [word.confidence for word in islice(words, len(split_units(text)))] for _, text in self._texts
        )
        means = [statistics.fmean(filter(None, each)) if any(each) else 0.0 for each in by_cue]
        least = _LEAST_CONFIDENCE * statistics.median(filter(None, means))
        unheard = [0 < mean < least for mean in means]
        removed = [text for _, text in compress(self._texts, unheard)]
        self._texts = [item for item, gone in zip(self._texts, unheard, strict=True) if not gone]
        return removed

    def on_its_clock(
        self, words: list[Word], skipped: list[Interval], seconds: float
    ) -> tuple[list[Word], list[Interval], float]:
        """The same times, from the start of the recording and not of `blocks`."""

        def moved(time: float) -> float:
            return round(self._start + time, 3)

        words = [replace(word, start=moved(word.start), end=moved(word.end)) for word in words]
        return words, [(moved(start), moved(end)) for start, end in skipped], moved(seconds)

    def segments(
        self, words: list[Word], skipped: list[Interval], seconds: float, max_seconds: float
    ) -> Iterator[tuple[Utterance, float]]:
        """Each lies within one speaker's turn, and keeps clear of the words on either side of it."""
        first = count = 0
        for _, items in groupby(self._texts, lambda item: item[0].labels):
            rows, texts = zip(*items, strict=True)
            stop = first + sum(len(split_units(text)) for text in texts)
            beside = [(word.start, word.end) for word in (*words[:first][-1:], *words[stop : stop + 1])]
            turn = replace(rows[0], source=self._source, text=join_texts(texts))
            for segment, confidence in cut(turn, words[first:stop], skipped + beside, seconds, max_seconds):
                count += 1
                yield replace(segment, id=f"{self.id}-{count:04d}"), confidence
            first = stop


def by_recording(rows: Iterable[Utterance | Problem]) -> list[Utterance | Problem | Cues]:
    """Rows of timed text are gathered where their recording first comes. The others stay as they are."""
    gathered: dict[object, list[CuedUtterance]] = {}
    items: list[Utterance | Problem | list[CuedUtterance]] = []
    for row in rows:
        if not isinstance(row, CuedUtterance):
            items.append(row)
        elif (key := (row.file, row.source.path, row.source.channel)) in gathered:
            gathered[key].append(row)
        else:
            items.append(gathered.setdefault(key, [row]))
    return [Cues(item) if isinstance(item, list) else item for item in items]
