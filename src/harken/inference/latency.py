"""How long after it is spoken a word appears, for a model that listens live."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from harken.console import progress_bar
from harken.data.loading.clips import Clips
from harken.inference.evaluation import read_or_empty
from harken.inference.live import CHUNK_MS, chunk_frames
from harken.inference.recognizer import Recognizer
from harken.scoring import Score

_MOST_CLIPS, _MOST_CLIP_SECONDS = 200, 60
_FEED_SECONDS = 0.01
_LOOKAHEAD_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class LiveScore(Score):
    chunk_ms: float
    latency_ms: float | None
    """The median, over words. None if there are none."""
    latency_p90_ms: float | None

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {key: getattr(self, key) for key in LiveScore.__annotations__}

    def __str__(self) -> str:
        if self.latency_ms is None:
            return super().__str__()
        return (
            f"{super().__str__()}\nIn chunks of {self.chunk_ms:g} ms, a word appears "
            f"{self.latency_ms:.0f} ms after its end (the median), and 90% of words within "
            f"{self.latency_p90_ms:.0f} ms."
        )


def with_latency(score: Score, recognizer: Recognizer, clips: Clips) -> LiveScore:
    """Measured on clips from all over the corpus. A word ends where the model puts it in the whole clip."""
    encoder, rate = recognizer.model.encoder, recognizer.input_format.sample_rate
    whole = recognizer.with_options(chunk_ms=None, method=recognizer.search.method, timestamps=True)
    rows, delays = range(0, len(clips.corpus), -(-len(clips.corpus) // _MOST_CLIPS) or 1), list[float]()
    with progress_bar("Timing the words", len(rows)) as advance:
        for clip in read_or_empty(clips, rows, {}):
            start = clip[: _MOST_CLIP_SECONDS * rate]
            ends = [(word.word, word.end) for word in whole.transcribe(start, sample_rate=rate)[0].words]
            delays += word_delays(ends, appearances(recognizer, start))
            advance(1)
    median, late = np.round(1000 * np.quantile(delays, [0.5, 0.9])).tolist() if delays else (None, None)
    chunk_ms = 1000 * encoder.frame_seconds * chunk_frames(encoder, recognizer.search.chunk_ms or CHUNK_MS)
    return LiveScore(**vars(score), chunk_ms=round(chunk_ms, 3), latency_ms=median, latency_p90_ms=late)


def appearances(recognizer: Recognizer, clip: np.ndarray) -> list[tuple[str, float]]:
    """Each word, and the seconds of audio after which it stood as it would stay. Computing takes no time."""
    wanted = recognizer.input_format
    live, step = recognizer.listen(wanted.sample_rate), max(1, round(_FEED_SECONDS * wanted.sample_rate))
    # A microphone goes on after the clip's end, so the last chunk takes as long as any other.
    wait = min((recognizer.search.chunk_ms or CHUNK_MS) / 1000 + _LOOKAHEAD_SECONDS, _MOST_CLIP_SECONDS)
    audio = np.concatenate(
        [clip, wanted.silence(0 if wanted.feature_dim else round(wait * wanted.sample_rate))]
    )
    shown, before = list[tuple[str, float]](), None
    for stop in range(step, len(audio) + 2 * step, step):
        heard = live.feed(audio[stop - step : stop]) if stop - step < len(audio) else live.finish()
        if heard is not before:
            now, before = stop / wanted.sample_rate, heard
            shown = [
                shown[index] if index < len(shown) and shown[index][0] == word.word else (word.word, now)
                for index, word in enumerate(heard.words)
            ]
    return shown


def word_delays(spoken: list[tuple[str, float]], shown: list[tuple[str, float]]) -> Iterator[float]:
    """For the words that the two lists share."""
    texts = ([word for word, _ in words] for words in (spoken, shown))
    for first, other, size in Levenshtein.editops(*texts).as_matching_blocks():
        yield from (shown[other + index][1] - spoken[first + index][1] for index in range(size))
