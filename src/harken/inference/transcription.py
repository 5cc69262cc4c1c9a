"""What a recognizer returns for a clip."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harken.decoding.hypothesis import NBest, Span
from harken.text.tokenizers import Tokenizer
from harken.text.writing import is_unspaced, join_texts


@dataclass(frozen=True, slots=True)
class Word:
    """Times are in seconds. In a script without spaces, each character is a word."""

    word: str
    start: float
    end: float
    confidence: float
    """The lowest probability among its tokens."""


@dataclass(frozen=True, slots=True)
class Segment:
    text: str
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Alternative:
    text: str
    score: float


@dataclass(frozen=True)
class Transcription:
    text: str
    flags: tuple[str, ...]
    """`capped` if the search had to end the text, and `looping` if it repeats itself."""
    nbest: tuple[Alternative, ...]
    """Best first, so it starts with `text`."""
    words: tuple[Word, ...]
    """With `timestamps`."""
    segments: tuple[Segment, ...]
    """The pieces in which the clip was searched. A short clip has one."""
    confidence: float | None
    """From 0 to 1. A CTC search gives it with `timestamps`."""


class Piece(NamedTuple):
    """A stretch of a clip, and what was found in it."""

    seconds: float
    hypotheses: NBest


def assemble(
    pieces: Iterable[Piece], tokenizer: Tokenizer, frame_seconds: float, nbest: int
) -> Transcription:
    joined, start = [Alternative("", 0.0)], 0.0
    flags: set[str] = set()
    words: list[Word] = []
    segments, confidences = [], []
    for seconds, hypotheses in pieces:
        endings = [Alternative(tokenizer.decode(found.tokens), found.score) for found in hypotheses]
        longer = [
            Alternative(join_texts([a.text, b.text]), a.score + b.score) for a in joined for b in endings
        ]
        distinct: dict[str, Alternative] = {}  # Different tokens can spell one text.
        for alternative in sorted(longer, key=lambda alternative: -alternative.score):
            distinct.setdefault(alternative.text, alternative)
        joined = list(distinct.values())[:nbest]
        best = hypotheses[0]
        flags.update(best.flags)
        segments.append(Segment(endings[0].text, round(start, 3), round(start + seconds, 3)))
        if best.spans:
            texts = [tokenizer.pieces[token] for token in best.tokens]
            words += timed_words(texts, best.spans, frame_seconds, start, start + seconds)
        elif best.confidence is not None:
            confidences.append(best.confidence)
        start += seconds
    confidences = [word.confidence for word in words] or confidences
    confidence = round(statistics.fmean(confidences), 4) if confidences else None
    return Transcription(
        joined[0].text, tuple(sorted(flags)), tuple(joined), tuple(words), tuple(segments), confidence
    )


def timed_words(
    texts: Sequence[str],
    spans: Sequence[Span],
    frame_seconds: float,
    start: float = 0.0,
    end: float = math.inf,
) -> list[Word]:
    """Group the tokens' `texts` into words. Frames count from `start`."""
    groups: list[list[tuple[str, Span]]] = []
    in_word = False
    for text, span in zip(texts, spans, strict=True):
        for character in text:
            if character == " ":
                in_word = False
                continue
            if not in_word or is_unspaced(character):
                groups.append([])
            groups[-1].append((character, span))
            in_word = not is_unspaced(character)
    return [
        Word(
            "".join(character for character, _ in group),
            round(start + group[0][1].start * frame_seconds, 3),
            round(min(start + group[-1][1].stop * frame_seconds, end), 3),
            round(min(span.probability for _, span in group), 4),
        )
        for group in groups
    ]
