"""Cuts a recording whose words have times into training segments."""

import bisect
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from harken.data.utterance import Utterance
from harken.inference.captions import cut_text, split_at_gaps
from harken.inference.transcription import Word
from harken.text.writing import collapse_spaces

Interval = tuple[float, float]
_PAUSE_SECONDS = 2.0
_MARGIN_SECONDS = 0.4


def cut(
    recording: Utterance, words: list[Word], skipped: list[Interval], seconds: float, max_seconds: float
) -> Iterator[tuple[Utterance, float]]:
    """Segments that hold every word once and nothing that was skipped, each with its mean confidence."""
    breaks = {bisect.bisect(words, (start + end) / 2, key=lambda word: word.start) for start, end in skipped}
    parts = [
        slice(first + part.start, first + part.stop)
        for first, last in pairwise(sorted({0, *breaks, len(words)}))
        for part in split_at_gaps(words[first:last], max_seconds - 2 * _MARGIN_SECONDS, 10**9, _PAUSE_SECONDS)
    ]
    texts = map(collapse_spaces, cut_text(recording.text, words, parts))
    for number, (part, text) in enumerate(zip(parts, texts, strict=True), 1):
        first, last = words[part.start].start, words[part.stop - 1].end
        # A segment's margin reaches at most halfway to any other speech.
        earlier = [word.end for word in words[: part.start][-1:]] + [b for _, b in skipped if b <= first]
        later = [word.start for word in words[part.stop :][:1]] + [a for a, _ in skipped if a >= last]
        start = max(first - _MARGIN_SECONDS, 0.0, *((time + first) / 2 for time in earlier))
        end = min(last + _MARGIN_SECONDS, seconds, *((time + last) / 2 for time in later))
        offset = round((recording.source.offset or 0.0) + start, 3)
        source = replace(recording.source, offset=offset, duration=round(end - start, 3))
        segment = replace(recording, id=f"{recording.id}-{number:04d}", text=text, source=source)
        yield segment, round(statistics.fmean(word.confidence for word in words[part]), 4)
