"""NIST's STM: `RECORDING CHANNEL SPEAKER START END [<LABELS>] TEXT`, for any number of recordings."""

import re
from collections.abc import Iterator
from pathlib import Path

from harken.data.formats import values
from harken.data.formats.timed.cues import Cue, without_tags
from harken.data.utterance import BadRow, Problem, shown
from harken.textfiles import read_lines

_LABELS = re.compile(r"<([^<>\s]*)>\s*")
_ALTERNATIVES = re.compile(r"\{\s*([^{}/]*?)\s*/[^{}]*\}")
_MARKS = re.compile(r"(?<=\S)\(\d\)|\(%\w+\)|[()]|(?<!\S)@(?!\S)")  # Pronunciations, optional and null words.
_NO_SPEECH = "ignore_time_segment_in_scoring", "inter_segment_gap", "excluded_region"


def read_stm(path: Path) -> Iterator[tuple[str, Cue | Problem]]:
    """Each segment, after its recording's name."""
    for number, line in read_lines(path, strict=False):
        if not line.lstrip().startswith(";;"):
            try:
                yield line.split()[0], _segment(values.string(line, "text"), number)
            except BadRow as fault:
                yield line.split()[0], fault.at(path, number)


def _segment(line: str, number: int) -> Cue:
    if len(cells := line.split(maxsplit=5)) < 5:
        raise BadRow("bad_row", f"{shown(line)} must be RECORDING CHANNEL SPEAKER START END TEXT. Mend it.")
    _, side, speaker, start, end, text = [*cells, ""][:6]
    times = values.seconds(start, "start") or 0.0, values.seconds(end, "end") or 0.0
    channel = max(0, int(side) - 1) if side.isdecimal() else {"a": 0, "b": 1}.get(side.lower())
    fields = {}
    if labels := _LABELS.match(text):
        text, fields = text[labels.end() :], {"labels": labels[1].split(",")}
    if speaker.lower() in _NO_SPEECH or text.strip().lower() in _NO_SPEECH:
        text = ""
    text = without_tags(_MARKS.sub("", _ALTERNATIVES.sub(r"\1", text)))
    return Cue(*times, text, number, values.label(speaker, "speaker"), channel, fields)
