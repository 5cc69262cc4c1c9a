"""Timed text: groups words into phrases, and writes SRT, WebVTT and CTM."""

import html
from collections.abc import Iterator, Sequence
from itertools import accumulate

import regex

from harken.inference.transcription import Segment, Transcription, Word

_CUE_SECONDS, _CUE_CHARACTERS, _CUE_PAUSE = 6.0, 84, 1.0
_LINGER_SECONDS = 0.4  # CTC marks where a token is heard, and the word goes on a little.
_CLINGING = regex.compile(r"[\p{M}\p{Term}\p{Pe}\p{Pf}]+")  # No line starts with a tone mark or a comma.
SENTENCE_END = regex.compile(r"\p{STerm}[\p{QMark}\p{Pe}]*$")
_CLAUSE_END = regex.compile(r"\p{Term}[\p{QMark}\p{Pe}]*$")
_MARK_SECONDS = 0.25


def split_at_gaps(
    words: Sequence[Word], max_seconds: float, max_characters: int, pause: float
) -> list[slice]:
    """Cut at every `pause`, and cut whatever is still too long at its widest gap or at a mark."""
    parts, start = [], 0
    while start < len(words):
        stop, size = start + 1, len(words[start].word)
        while stop < len(words) and words[stop].start - words[stop - 1].end < pause:
            size += 1 + len(words[stop].word)
            if words[stop].end - words[start].start > max_seconds or size > max_characters:
                candidates = range(start + 1 + (stop - start) // 3, stop + 1)
                stop = max(candidates, key=lambda index: (_gap(words[index - 1], words[index]), index))
                break
            stop += 1
        while stop < len(words) and _CLINGING.fullmatch(words[stop].word):
            stop += 1
        parts.append(slice(start, stop))
        start = stop
    return parts


def _gap(before: Word, after: Word) -> float:
    """A comma counts as a short pause, and the end of a sentence as twice that."""
    marks = [mark for mark in (_CLAUSE_END, SENTENCE_END) if mark.search(before.word)]
    return after.start - before.end + _MARK_SECONDS * len(marks)


def cut_text(text: str, words: Sequence[Word], parts: Sequence[slice]) -> list[str]:
    """The stretch of `text` that holds each part of its `words`, with the spaces that it has there."""
    places = [index for index, character in enumerate(text) if not character.isspace()]
    edges = [0, *accumulate(len(word.word) for word in words)]
    return [text[places[edges[part.start]] : places[edges[part.stop] - 1] + 1] for part in parts]


def cues(result: Transcription) -> list[Segment]:
    """Without a time for every word, they are the chunks in which the clip was searched."""
    words = result.words
    if not words or "".join(word.word for word in words) != "".join(result.text.split()):
        return [segment for segment in result.segments if segment.text]
    found, parts = [], split_at_gaps(words, _CUE_SECONDS, _CUE_CHARACTERS, _CUE_PAUSE)
    for part, text in zip(parts, cut_text(result.text, words, parts), strict=True):
        limit = words[part.stop].start if part.stop < len(words) else result.segments[-1].end
        limit = min(limit, words[part][0].start + _CUE_SECONDS)
        end = max(words[part][-1].end, min(words[part][-1].end + _LINGER_SECONDS, limit))
        found.append(Segment(text, words[part][0].start, end))
    return found


def srt(result: Transcription, name: str) -> Iterator[str]:
    for number, cue in enumerate(cues(result), 1):
        text = regex.sub("--+>", "->", cue.text)  # SRT has no escapes, and that arrow would start a cue.
        yield f"{number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n{text}\n"


def vtt(result: Transcription, name: str) -> Iterator[str]:
    yield "WEBVTT\n"
    for cue in cues(result):
        yield f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{html.escape(cue.text, quote=False)}\n"


def ctm(result: Transcription, name: str) -> Iterator[str]:
    for word in result.words:
        times = f"{word.start:.3f} {word.end - word.start:.3f}"
        yield f"{'_'.join(name.split())} 1 {times} {word.word} {word.confidence:.3f}"


def _clock(seconds: float, decimal: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal}{milliseconds % 1000:03}"
