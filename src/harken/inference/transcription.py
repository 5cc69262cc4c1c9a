"""What a recognizer returns for a clip."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple

import regex

from harken.decoding.search import NBest, Span
from harken.text.tokenizers import Tokenizer
from harken.text.writing import join_texts, separate_units

_SILENT_MARK = regex.compile(r"[\p{Term}\p{QMark}\p{Dash}\p{Ps}\p{Pe}\u00a1\u00bf\u2026]")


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
    """`capped` if the search had to end the text, and `looping` if it repeats itself. SLAM-ASR has more."""
    nbest: tuple[Alternative, ...]
    """Best first, so it starts with `text`."""
    words: tuple[Word, ...]
    """With `timestamps`."""
    segments: tuple[Segment, ...]
    """The chunks in which the clip was searched. A short clip has one."""
    confidence: float | None
    """From 0 to 1. A CTC search gives it with `timestamps`."""
    language: str | None = None
    """From a model that is told one, or detects it."""


class Chunk(NamedTuple):
    """A stretch of a clip, and what was found in it."""

    seconds: float
    hypotheses: NBest


def assemble(
    chunks: Iterable[Chunk], tokenizer: Tokenizer, frame_seconds: float, nbest: int
) -> Transcription:
    joined, start = [Alternative("", 0.0)], 0.0
    flags: set[str] = set()
    words: list[Word] = []
    segments, confidences, language = [], [], None
    for seconds, hypotheses in chunks:
        endings = [Alternative(tokenizer.decode(found.tokens), found.score) for found in hypotheses]
        pairs = product(joined, endings)
        longer = (Alternative(join_texts([a.text, b.text]), a.score + b.score) for a, b in pairs)
        distinct: dict[str, Alternative] = {}  # Different tokens can spell one text.
        for alternative in sorted(longer, key=lambda alternative: -alternative.score):
            distinct.setdefault(alternative.text, alternative)
        joined = list(distinct.values())[:nbest]
        best, end = hypotheses[0], start + seconds
        language = language or best.language
        flags.update(best.flags)
        segments.append(Segment(endings[0].text, round(start, 3), round(end, 3)))
        if best.spans:
            pieces, own = zip(*_whole_characters(tokenizer, best.tokens, best.spans), strict=True)
            texts, spans = separate_units("".join(pieces)).split(), spans_by_character(pieces, own)
            words += (timed_word(text, spans, frame_seconds, start, end) for text in texts)
        elif best.confidence is not None:
            confidences.append(best.confidence)
        start = end
    confidences = [word.confidence for word in words] or confidences
    confidence = round(statistics.fmean(confidences), 4) if confidences else None
    parts = tuple(sorted(flags)), tuple(joined), tuple(words), tuple(segments)
    return Transcription(joined[0].text, *parts, confidence, language)


def _whole_characters(
    tokenizer: Tokenizer, tokens: Sequence[int], spans: Sequence[Span]
) -> Iterator[tuple[str, Span]]:
    for text, places in tokenizer.whole_characters(tokens):
        own = [spans[place] for place in places]
        yield text, Span(own[0].start, own[-1].stop, min(span.probability for span in own))


def spans_by_character(pieces: Sequence[str], spans: Sequence[Span]) -> Iterator[Span]:
    """For each character but the spaces, the span of its token."""
    return (span for piece, span in zip(pieces, spans, strict=True) for _ in "".join(piece.split()))


def timed_word(text: str, spans: Iterator[Span], frame_seconds: float, offset: float, limit: float) -> Word:
    """It takes a span for each character. Frames count from `offset` seconds, and the word ends by `limit`.

    Its marks do not count in its times, since a model may write a full stop seconds after the word.
    """
    own = list(islice(spans, len(text)))
    spoken = [span for character, span in zip(text, own, strict=True) if not _SILENT_MARK.match(character)]
    first, last = (spoken or own)[0].start, (spoken or own)[-1].stop
    start, end = (min(offset + frame * frame_seconds, limit) for frame in (first, last))
    return Word(text, round(start, 3), round(end, 3), round(min(span.probability for span in own), 4))
