"""Makes an utterance of a row with named fields, and names any field that may place it and is not read."""

import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from harken.audio.source import Source
from harken.data.formats import fields, values
from harken.data.formats.fields import fold, listed, repeated_name, roles_of
from harken.data.paths import SourceInSamples
from harken.data.reading import Reading
from harken.data.utterance import BadRow, Problem, Utterance

Record = Mapping[str, Any]

ALREADY_CUT = "is not read: audio that is stored with its row is taken to be cut already."
_TICKS_PER_SECOND = (1000, 8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000)
_ROWS_INSPECTED = 200
_NAME_OF_A_TIME = re.compile(
    r".*(start|begin|onset|offset).*|(beg|from|end|stop).*|.*(end|stop)"
    r"|t[01]|in|out|time(s|stamps?|code)?|segment|span|range|interval"
)
_NUMBERS = re.compile(r"[\[({].*\d.*|\W*\d[\d\W]*m?s?")
_FRACTION = re.compile(r"\d+[.,]\d+")
_SURELY_A_TIME = re.compile(r"\d+:[\d:]+[.,]\d+.*|.*\b(start|begin|offset)\w*['\"]?[:=] ?\d.*")
_NO_TIME = re.compile(r"|[^\d.-].*|\d[\d -]{6,}")  # A word, or a telephone number.


class RecordReader:
    """Reads the records of one file. Paths stay as written, for `resolve_paths` to make absolute."""

    def __init__(self, path: Path | str, reading: Reading, *, decimal_comma: bool = False) -> None:
        self._file = str(path)
        self._reading = reading
        self._decimal_comma = decimal_comma
        self._shapes: set[tuple[object, ...]] = set()
        self._first_sources: list[Source] = []
        self._first_split: object = None

    def __call__(self, record: Record, line: int, embedded: Source | None = None) -> Utterance | Problem:
        """`embedded` is where the audio lies when the record names no file for it."""
        names = tuple(record)
        roles = roles_of(names)
        id = None
        try:
            for cell in map(record.get, roles.values()):
                if isinstance(cell, BadRow):  # From a workbook.
                    raise cell
            id = _label(record, roles.get("id"))
            if name := repeated_name(names):
                raise BadRow("repeated_field", f"The row has '{name}' twice. Remove or rename one.")
            start = self._time(record, roles, "offset")
            source = self._source(record, roles, embedded or _written_source(record, roles), start)
            id = id or _default_id(source)
            speaker, language = _label(record, roles.get("speaker")), _label(record, roles.get("language"))
            text = self._text(record, roles.get("text"))
            prompt = values.prompt(record[name], name) if (name := roles.get("prompt")) else None
        except BadRow as fault:
            return self._reading.described(fault.at(self._file, line, id), _labels(record))
        shape = names, start is None, source.duration is None
        if len(self._first_sources) < _ROWS_INSPECTED or shape not in self._shapes:
            self._shapes.add(shape)
            self._note_unread(record, roles, source, has_start=start is not None)
        if "split" in roles:
            self._note_split(record[roles["split"]])
        times = [] if start is None else [roles.get(role) for role in ("offset", "end", "duration")]
        others = values.other_fields({it: record[it] for it in fields.other_names(names) if it not in times})
        return Utterance(id, text, source, self._file, line, speaker, language, prompt, others)

    def _text(self, record: Record, name: str | None) -> str:
        if not self._reading.need_text and (name is None or not isinstance(record[name], str)):
            return ""
        if name is None:
            raise BadRow("missing_text", f"The row has no 'text'; its fields are {listed(record)}. Add it.")
        return values.transcript_text(record[name], name)

    def _source(self, record: Record, roles: dict[str, str], place: Source, start: float | None) -> Source:
        channel = values.channel(record[name], name) if (name := roles.get("channel")) else None
        end, duration = self._time(record, roles, "end"), self._time(record, roles, "duration")
        kind = Source
        if start is None and duration and fields.is_ambiguous(roles["duration"]):
            self._note(f"'{roles['duration']}' is not read in rows that have no '{roles['offset']}'.")
            duration = None
        if end is not None:
            start = start or 0.0
            # SpeechBrain counts both ends in samples. Its duration, in seconds, tells at what rate.
            rates = _rates(end - start, duration)
            if len(rates) == 1:
                self._note(f"'{roles['end']}' and its start are read as counting {rates[0]:,} to a second.")
                start, end = start / rates[0], end / rates[0]
            elif rates or fields.in_samples(roles["end"]):
                kind, duration = SourceInSamples, None
            elif duration and fields.is_ambiguous(roles["duration"]):
                duration = None
            duration = values.span(start, end, duration)
        elif start and fields.in_samples(roles["offset"]):
            kind, duration = SourceInSamples, None
        if kind is SourceInSamples and place.storage != "file":
            raise BadRow("bad_segment", "Only an audio file's times can count samples. Give seconds.")
        return kind(place.path, place.storage, place.member, start, duration, channel)

    def _time(self, record: Record, roles: dict[str, str], role: str) -> float | None:
        if (name := roles.get(role)) is None or record[name] in (None, ""):
            return None
        if fields.is_ambiguous(name):
            # `from` and `to` may be languages or callers. If only one of them is no time, it is a mistake.
            judged = [role] if role == "duration" else ["offset", "end"]
            cells = (record[it] for it in map(roles.get, judged) if it and fields.is_ambiguous(it))
            if all(_NO_TIME.fullmatch(str(cell).strip()) for cell in cells):
                self._note(f"'{name}' is not read where it holds no time.")
                return None
        time = values.seconds(record[name], name, decimal_comma=self._decimal_comma)
        return time / 1000 if time and fields.in_milliseconds(name) else time

    def _note_unread(self, record: Record, roles: dict[str, str], source: Source, has_start: bool) -> None:
        """A field that places a segment and is not read would pair a transcript with the wrong audio."""
        others = {name: str(record[name])[:100].strip() for name in record if name not in roles.values()}
        numbers = [name for name, value in others.items() if _NUMBERS.fullmatch(value)]
        if has_start:
            for name in filter(fields.is_ambiguous, roles.values()):
                self._note(f"'{name}' is read as a segment's time. If it is something else, rename it.")
            unread = numbers if source.duration is None else []
            effect, remedy = "runs to the end of its file", "end, write that in seconds and name it 'end'"
        else:
            # Rows that have an end, or share a file, are surely segments, whatever their fields are called.
            are_segments = source.offset is not None or source in self._first_sources
            unread = (
                [name for name in numbers if are_segments or _NAME_OF_A_TIME.fullmatch(fold(name))]
                or [name for name, value in others.items() if _SURELY_A_TIME.fullmatch(value)]
                or _rising_pair({name: others[name] for name in numbers})
            )
            effect, remedy = "starts where its file does", "start, write that in seconds and name it 'start'"
        self._first_sources.append(source)
        if unread:
            fact = f"{listed(unread)} {'are' if unread[1:] else 'is'} not read, so each clip {effect}"
            self._note(f"{fact}. To give a segment's {remedy}.")

    def _note_split(self, split: object) -> None:
        self._first_split = self._first_split or split
        is_chosen = any(fold(condition).startswith("split") for condition in self._reading.options.where)
        if split and split != self._first_split and not is_chosen:
            self._note(
                "it has rows of several splits, and all are read: its 'split' field selects nothing. "
                "Give each split a file, or choose one with --where 'split == train' (data.where)."
            )

    def _note(self, message: str) -> None:
        self._reading.note(f"{self._file}: {message}")


def _rates(ticks: float, seconds: float | None) -> list[int]:
    """The usual rates at which `ticks` last `seconds`, to the nearest tenth. Empty if they are seconds."""
    if not seconds or abs(ticks - seconds) <= 0.1:
        return []
    return [rate for rate in _TICKS_PER_SECOND if abs(ticks / rate - seconds) <= min(0.05, seconds / 5)]


def _rising_pair(numbers: dict[str, str]) -> list[str]:
    """Neighbouring decimal fractions, of which the second is up to a minute more: a start and an end?"""
    times = {name: float(it.replace(",", ".")) for name, it in numbers.items() if _FRACTION.fullmatch(it)}
    return next(([a, b] for a, b in pairwise(times) if 0 < times[b] - times[a] <= 60), [])


def _label(record: Record, name: str | None) -> str | None:
    return name and values.label(record[name], name)


def _labels(record: Record) -> dict[str, Any]:
    """Those of an unusable row."""
    roles = roles_of(tuple(record))
    named = {name: role for role, name in roles.items() if role in ("speaker", "language", "prompt")}
    named |= {name: name for name in fields.other_names(tuple(record))}
    return values.other_fields({role: record[name] for name, role in named.items()})


def _written_source(record: Record, roles: dict[str, str]) -> Source:
    for role in ("features", "audio"):
        value = record[roles[role]] if role in roles else None
        if isinstance(value, dict) and "path" in value:  # How Hugging Face writes an audio column.
            value = value["path"]
        if value is not None and (path := values.string(value, roles[role]).strip()):
            return Source(path, "file" if role == "audio" else "features")
    name = roles.get("audio") or roles.get("features")
    fault = f"'{name}' is empty" if name else f"The row has no 'audio_filepath', only {listed(record)}"
    raise BadRow("missing_audio", f"{fault}. Give the path of the audio file.")


def _default_id(source: Source) -> str:
    """The whole path as written, since names recur across folders, with what tells a file's clips apart."""
    if source.storage in ("file", "features"):
        name = source.path.replace("\\", "/").removeprefix("./")
    else:
        name = f"{Path(source.path).name}:{source.member.rpartition(':')[0]}"
    if source.offset is not None:
        name += f"@{source.offset:.3f}" + ("" if source.duration is None else f"+{source.duration:.3f}")
    return name if source.channel is None else f"{name}#{source.channel}"
