"""Checks on the single values of a row."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from babel.numbers import parse_decimal

from harken.audio.source import Source
from harken.data.reading import ReadOptions
from harken.data.utterance import BadRow, escaped, shown
from harken.textfiles import has_bad_bytes

_SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[\w/.]+[?!]|#\w/\w|#NV")  # In any language: #NAME?, #WERT!, #N/A
_CHANNELS = {"a": 0, "b": 1, "left": 0, "right": 1}
"""Telephone corpora call the two sides A and B."""
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)")
_SPACE_BETWEEN_GROUPS = re.compile(r"(?<=\d)['’ ](?=\d{3})")


def string(value: object, field: str) -> str:
    if not isinstance(value, str):
        nested = value is None or isinstance(value, list | dict)
        remedy = "Write one string" if nested else "Put it in quotes, or in a spreadsheet format it as text"
        raise BadRow("wrong_type", f"'{field}' is {_described(value)}, but must be a string. {remedy}.")
    if has_bad_bytes(value):
        remedy = "Save the file as UTF-8 (in Excel, as 'CSV UTF-8')"
        raise BadRow("bad_encoding", f"'{field}' is {shown(value)}, which is not valid UTF-8. {remedy}.")
    return value


def transcript_text(value: object, field: str) -> str:
    """A spreadsheet takes a cell that starts with `=`, `+` or `-` for a formula, and saves its error."""
    text = string(value, field)
    if (_SPREADSHEET_ERROR.fullmatch(text) and text.isupper()) or re.fullmatch(r"Err:5\d\d", text):
        fault = f"'{field}' is {text}, a spreadsheet's error in place of the transcript"
        raise BadRow("bad_cell", f"{fault}. Format the column as text, and type it again.")
    return text


def label(value: object, field: str) -> str | None:
    """An id, a speaker or a language. Corpora often number these, so a whole number will do."""
    if value is None or (type(value) is float and math.isnan(value)):  # NaN is pandas's empty cell.
        return None
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    # Composed, or one speaker typed on two systems would count as two.
    return unicodedata.normalize("NFC", string(value, field).strip()) or None


def prompt(value: object, field: str) -> str | None:
    """Text is passed on unchanged, and an empty cell is no prompt."""
    return label(value, field) and (value if isinstance(value, str) else label(value, field))


def other_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON holds them. Training needs none of them, so none makes its row unusable."""
    kept = {}
    for name, value in record.items():
        if isinstance(value, str):
            value = (escaped(value) if has_bad_bytes(value) else value).strip() or None
        elif isinstance(value, BadRow | bytes) or (isinstance(value, float) and not math.isfinite(value)):
            value = None
        elif not isinstance(value, int | float | list | dict | None):
            value = str(value)  # A date, say.
        if value is not None:
            kept[escaped(name) if has_bad_bytes(name) else name] = value
    return kept


def seconds(value: object, field: str, *, decimal_comma: bool = False) -> float | None:
    """`decimal_comma` says that `1,234` is known not to be a thousand and more."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    numbers = readings(str(value))
    if len(numbers) > 1 and not decimal_comma:
        either = " or ".join(f"{number:g}" for number in sorted(numbers))
        raise BadRow("bad_number", f"'{field}' is '{value}', which may mean {either}. Write one of those.")
    if numbers and 0 <= min(numbers) < math.inf:
        return min(numbers)
    rule = "must be seconds, 0 or more. Write a number such as 4.25"
    raise BadRow("bad_number", f"'{field}' is {_described(value)}, but {rule}.")


def readings(text: str) -> set[float]:
    """What a time may mean: as Python writes it, on a clock, or with a decimal point or a decimal comma."""
    with suppress(ValueError):
        return {float(text)}
    text = unicodedata.normalize("NFKC", text).strip()  # Full-width digits, no-break spaces.
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, rest = clock.groups("0")
        return {3600 * int(hours) + 60 * int(minutes) + float(rest.replace(",", "."))}
    numbers = set()
    for locale, mark in (("en", ","), ("de", ".")):
        with suppress(ValueError, ArithmeticError):
            numbers.add(float(parse_decimal(_SPACE_BETWEEN_GROUPS.sub(mark, text), locale, strict=True)))
    return numbers


def span(start: float, end: float, stated: float | None = None) -> float:
    """The duration of a segment that is given by its two ends."""
    if end <= start:
        fault = f"ends at {end:g} s but starts at {start:g} s. Mend the times"
    elif stated is not None and abs(end - start - stated) > 0.1:
        fault = f"runs from {start:g} to {end:g}, but its duration is {stated:g}. Give all three in seconds"
    else:
        return round(end - start, 9)
    raise BadRow("bad_segment", f"The segment {fault}.")


def channel(value: object, field: str) -> int | None:
    written = str(value).strip()
    if value is None or not written:
        return None
    if written.lower() in _CHANNELS:
        return _CHANNELS[written.lower()]
    if re.fullmatch(r"[0-9]{1,5}(\.0+)?", written):
        return int(float(written))
    rule = "must be one channel's number, counted from 0. Leave it out to mix the channels down"
    raise BadRow("bad_number", f"'{field}' is {_described(value)}, but {rule}.")


def command(value: str, options: ReadOptions) -> Source:
    """Audio that a shell command writes. A corpus is someone else's file, so those run only on request."""
    text = string(value, "command").strip().removesuffix("|").rstrip()
    if not options.allow_commands:
        raise BadRow(
            "command_not_allowed",
            f"The audio comes from the shell command {shown(text)}, and commands do not run unless you "
            "allow them. If you trust this corpus, add --allow-commands "
            "(in training, data.allow_commands=true).",
        )
    return Source("", "command", text)


def _described(value: object) -> str:
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | list | dict):
        kind = "list" if isinstance(value, list) else "object" if isinstance(value, dict) else "number"
        return f"the {kind} {shown(value)}"
    return shown(value) if isinstance(value, str) else f"the {type(value).__name__} {shown(str(value))}"
