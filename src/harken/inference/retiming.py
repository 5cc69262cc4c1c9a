"""Timed text whose times may be loose. A recording's cues are aligned in long passages, and cut anew.

The cues' own times say only where to look, give or take a minute, so an offset or a drift does no harm.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress, groupby, islice, pairwise
from operator import itemgetter

import numpy as np

from harken.data.formats.timed.cues import Cue, CuedUtterance
from harken.data.loading.clips import InputFormat
from harken.data.utterance import Problem, Utterance
from harken.errors import HarkenError
from harken.inference.segments import Interval, cut
from harken.inference.transcription import Word
from harken.text.writing import join_texts, split_units

Placed = tuple[list[Word], list[Interval], float]
"""The words, any speech that is not among them, and the time up to which the model listened."""
Place = Callable[[list[str], Interval], Placed]
"""Finds some words within a stretch of what the model has heard."""

_MOST_OFFSET_SECONDS = 60.0
_PASSAGE_CHARACTERS = 600
"""The search is exact for two. In a longer text, one cue that is not said could lead it astray."""
_LEAST_CONFIDENCE = 0.4
"""Of a cue that is said, as a share of the recording's median, which tells how well the model hears."""
_LEAST_MEDIAN = 0.15
"""Below this, the words lie wherever the search had to put them."""


class Cues:
    """Those of one channel of a recording."""

    def __init__(self, rows: Sequence[CuedUtterance]) -> None:
        first, cues = rows[0], [cue for row in rows for cue in row.cues]
        self.id = first.recording + ("" if first.source.channel is None else f"#{first.source.channel}")
        self.file, self.line = first.file, first.line
        self._source = replace(first.source, offset=None, duration=None)
        self._cues = [(row, cue) for row in rows for cue in row.cues]
        self._start = max(0.0, min(cue.start for cue in cues) // 1 - _MOST_OFFSET_SECONDS)
        self._end = max(cue.end for cue in cues) + _MOST_OFFSET_SECONDS

    def blocks(self, wanted: InputFormat) -> Iterator[np.ndarray]:
        left = (self._end - self._start) * wanted.sample_rate
        for block in wanted.blocks(replace(self._source, offset=self._start or None)):
            yield block
            if (left := left - len(block)) < 0:
                return

    def align(self, place: Place) -> tuple[Placed, list[str]]:
        """Also removes and gives the cues that are not said. One that the model cannot write is kept."""
        placed, removed = self._in_passages(place), list[str]()
        # Such a cue takes frames from its neighbours, so they are judged again once it is gone.
        for spares_neighbours in (True, False):
            means = self._confidences(placed[0])
            if (median := np.median(means[means < np.inf])) < _LEAST_MEDIAN:
                raise HarkenError(
                    f"The model hears too little of this text: its median confidence is {median:.2f}. Check "
                    "that the text is this recording's, is no translation, and is under a minute off; or use "
                    "a model that knows the language."
                )
            unheard = means < _LEAST_CONFIDENCE * median
            if spares_neighbours:
                unheard &= means <= np.minimum(np.r_[np.inf, means[:-1]], np.r_[means[1:], np.inf])
            if not unheard.any():
                break
            removed += [cue.text for _, cue in compress(self._cues, unheard)]
            self._cues = list(compress(self._cues, ~unheard))
            placed = self._in_passages(place)
        return placed, removed

    def _confidences(self, words: Iterable[Word]) -> np.ndarray:
        """Each cue's mean, or infinity if the model can write none of it."""
        each = (word.confidence for word in words)
        by_cue = ([*filter(None, islice(each, len(split_units(cue.text))))] for _, cue in self._cues)
        return np.array([np.mean(own) if own else np.inf for own in by_cue])

    def _in_passages(self, place: Place) -> Placed:
        """Each starts where the last one's words end, and is held in place by being aligned with the next."""
        passages, words, skipped, now = self._passages(), list[Word](), list[Interval](), 0.0
        for passage, following in pairwise(passages[:-1]):
            found, gaps, _ = self._placed(passage + following, place, now)
            words += found[: sum(len(split_units(cue.text)) for cue in passage)]
            now = words[-1].end
            skipped += [gap for gap in gaps if gap[0] < now]
        found, gaps, end = self._placed([*chain(*passages[-2:])], place, now)
        return words + found, skipped + gaps, end

    def _passages(self) -> list[list[Cue]]:
        cues = [cue for _, cue in self._cues]
        numbers = np.cumsum([len(cue.text) + 1 for cue in cues]) // _PASSAGE_CHARACTERS
        return [[cue for _, cue in run] for _, run in groupby(zip(numbers, cues, strict=True), itemgetter(0))]

    def _placed(self, passage: Sequence[Cue], place: Place, start: float) -> Placed:
        """With times from the start of the recording, and not of `blocks`."""

        def moved(time: float) -> float:
            return round(self._start + time, 3)

        end = max(cue.end for cue in passage) + _MOST_OFFSET_SECONDS
        said = [word for cue in passage for word in split_units(cue.text)]
        words, skipped, end = place(said, (max(0.0, start - self._start), end - self._start))
        words = [replace(word, start=moved(word.start), end=moved(word.end)) for word in words]
        return words, [(moved(first), moved(last)) for first, last in skipped], moved(end)

    def segments(
        self, words: list[Word], skipped: list[Interval], seconds: float, max_seconds: float
    ) -> Iterator[tuple[Utterance, float]]:
        """Each lies within one speaker's turn, and keeps clear of the words on either side of it."""
        first = count = 0
        for _, items in groupby(self._cues, lambda item: item[0].labels):
            rows, texts = zip(*((row, cue.text) for row, cue in items), strict=True)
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
