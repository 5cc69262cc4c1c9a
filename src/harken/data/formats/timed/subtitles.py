"""SRT and WebVTT: the words that are said, without styles, sounds, names or rolling captions' repeats."""

import html
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import regex
import srt
import webvtt

from harken.data.formats.timed.cues import Cue, in_order
from harken.errors import HarkenError
from harken.text.writing import collapse_spaces, join_texts
from harken.textfiles import read_lines

_TIMES = re.compile(r"\s*\S*\d\s*-+ ?>\s*\d+:|\s*\d+:\d.*-+ ?>")
_SPACES_AFTER_TIMES = re.compile(r"(-->.*)\n[ \t]+(?=\n)")
_NO_CUE = re.compile(r"(NOTE|STYLE|REGION|WEBVTT)\b")
_VOICE = re.compile(r"<v(?:\.\S+)?\s+([^>]+)>|^\[([^\[\]\n]+)\]:", re.M)
_STYLE = re.compile(r"<rt>.*?</rt>|</?[A-Za-z][^<>]*>|<\d[\d:.]*>|\{\\[^{}]*\}|\{/?[biu]\}|[\u200e\u200f]")
_BREAK = re.compile(r"<br\s*/?>|\\N", re.IGNORECASE)
# Round brackets also hold what is said aside, so they go only with capitals or a whole line inside.
_SOUND = regex.compile(
    r"\[[^\[\]]*\]|【[^【】]*】|\(\p{Lu}{2}[^\p{Ll}()]*\)|^[-–—\s]*[(（][^()（）]*[)）]\s*$|[♩-♬]|^# | #$",
    regex.M,
)
_TURN = re.compile(r"^\s*(>>+|[-–—](?![\d-]))\s*")
# Up to four words, with particles such as "de la" between them, and perhaps a remark in brackets.
_NAME = regex.compile(
    r"(\p{Lu}[\w.'’-]*(?:(?: \p{Ll}{1,3}){0,2} [\p{Lu}\d#][\w.'’-]*){0,3})(?:\s*\([^()]*\))?\s*:(?:\s+|$)"
)


def read_srt(path: Path) -> list[Cue]:
    text, lines = _text_and_cue_lines(path)
    try:
        found = [(it.start.total_seconds(), it.end.total_seconds(), it.content) for it in srt.parse(text)]
    except (srt.SRTParseError, srt.TimestampParseError, OverflowError) as error:
        line = text.count("\n", 0, getattr(error, "expected_start", 0)) + 1
        raise _malformed(path, line, "00:01:02,500 --> 00:01:04,000") from None
    if len(found) != len(lines):
        swallowed = (at for at, (*_, said) in zip(lines[1:], found, strict=False) if _has_times(said))
        raise _malformed(path, next(swallowed, 1), "00:01:02,500 --> 00:01:04,000")
    return _spoken([Cue(*cue, line) for cue, line in zip(found, lines, strict=True)])


def read_vtt(path: Path) -> list[Cue]:
    text, lines = _text_and_cue_lines(path)
    if not text.lstrip().startswith("WEBVTT"):
        raise HarkenError(f"{path} does not start with WEBVTT. Add that line, or if it is SRT, rename it.")
    if stray := _stray_line(text):  # A blank line ends a cue, so a player would not show what follows.
        raise _malformed(path, stray, "00:01:02.500 --> 00:01:04.000")
    try:  # YouTube opens cues with a line of spaces, at which the library would end them.
        captions = webvtt.from_string(_SPACES_AFTER_TIMES.sub(r"\1\n<c></c>", text.lstrip())).captions
    except webvtt.errors.MalformedCaptionError:
        captions = []
    if len(captions) != len(lines):  # The format has a player skip such a cue in silence.
        rows = text.split("\n")
        odd = (at for at in lines if not re.match(r"\s*[\d:]+\.\d+\s*-->\s*[\d:]+\.\d", rows[at - 1]))
        raise _malformed(path, next(odd, 1), "00:01:02.500 --> 00:01:04.000")
    found = [(_seconds(it.start_time), _seconds(it.end_time), it.raw_text) for it in captions]
    return _spoken([Cue(*cue, line) for cue, line in zip(found, lines, strict=True)])


def _text_and_cue_lines(path: Path) -> tuple[str, list[int]]:
    lines = list(read_lines(path, keep_blank=True))
    return "".join(f"{line}\n" for _, line in lines), [at for at, line in lines if _TIMES.match(line)]


def _stray_line(text: str) -> int | None:
    """The first of a block of WebVTT that has no times, and is no header or note."""
    line, is_header = 1, True
    for block in text.split("\n\n"):
        is_header = is_header and not _has_times(block)
        if (words := block.lstrip()) and not (is_header or _has_times(block) or _NO_CUE.match(words)):
            return line + block.count("\n", 0, len(block) - len(words))
        line += block.count("\n") + 2
    return None


def _has_times(text: str) -> bool:
    return any(map(_TIMES.match, text.split("\n")))


def _seconds(time: webvtt.models.Timestamp) -> float:
    return float(3600 * time.hours + 60 * time.minutes + time.seconds + time.milliseconds / 1000)


def _malformed(path: Path, line: int, example: str) -> HarkenError:
    return HarkenError(f"{path}:{line}: this is no cue. Each starts with a line of times, as in {example}.")


def _spoken(cues: Sequence[Cue]) -> list[Cue]:
    cues = in_order(cues)
    texts = _unrolled([_lines(cue.text) for cue in cues])
    # Meeting software names the speaker of every cue.
    all_named = sum(bool(_NAME.match(lines[0])) for lines in texts if lines) > max(1, 0.8 * len(texts))
    unmarked = (_TURN.sub("", line) for lines in texts for line in lines or ())
    uses = Counter(name[1] for name in map(_NAME.match, unmarked) if name)
    spoken = []
    for cue, lines in zip(cues, texts, strict=True):
        speakers: list[str | None] = [html.unescape(a or b).strip() for a, b in _VOICE.findall(cue.text)]
        said: list[str] = []
        for line in lines or ():
            if turn := _TURN.match(line):
                line = line[turn.end() :]
            if (name := _NAME.match(line)) and (_is_label(name, uses) or (all_named and not said)):
                line = line[name.end() :]
                speakers += [None, name[1]] if said and not speakers else [name[1]]
            elif turn and said:
                speakers.append(None)
            said.append(collapse_spaces(line.replace(">>", " ")))
        if lines is not None:
            speaker = speakers[0] if len(set(speakers)) == 1 else None
            spoken.append(replace(cue, text=join_texts(said), speaker=speaker))
    return [*map(_until, spoken, spoken[1:]), *spoken[-1:]]


def _is_label(name: regex.Match[str], uses: Counter[str]) -> bool:
    """It is in capitals. One that does not recur must open a sentence, and stand out from it or be short."""
    rest = name.string[name.end() :]
    stands_out = not rest.isupper() or (len(name[1].split()) <= 2 and max(uses.values()) > 1)
    return name[1].isupper() and (uses[name[1]] > 1 or (stands_out and not rest[:1].islower()))


def _lines(marked: str) -> list[str]:
    plain = _SOUND.sub(" ", html.unescape(_STYLE.sub("", _BREAK.sub("\n", _VOICE.sub("", marked)))))
    return list(filter(None, map(collapse_spaces, plain.split("\n"))))


def _unrolled(texts: Sequence[list[str]]) -> list[list[str] | None]:
    """Live and automatic captions show each line again above the next. None for a cue with nothing new."""
    shared = [
        max(count for count in range(len(lines) + 1) if not count or before[-count:] == lines[:count])
        for before, lines in pairwise([[], *texts])
    ]
    rolls = [0 < count < len(lines) for count, lines in zip(shared, texts, strict=True)]
    if sum(rolls) < max(1, len(texts) / 5):
        return list(texts)
    return [lines[count:] or (None if lines else []) for count, lines in zip(shared, texts, strict=True)]


def _until(cue: Cue, following: Cue) -> Cue:
    """A cue often stays on the screen after the next has come. One that outlasts it was interrupted."""
    lingers = cue.speaker == following.speaker and cue.start < following.start < cue.end <= following.end
    return replace(cue, end=following.start) if lingers and following.has_words else cue
