"""Checks on the single values of a row."""

import math
import re
import reprlib
import unicodedata
from pathlib import Path

from harken.data.utterance import Problem

_SURROGATE = re.compile("[\ud800-\udfff]")
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)")
_THOUSANDS_OR_DECIMAL = re.compile(r"[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"\d{1,3}([.,' ])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
shown = _short.repr


class BadRow(Exception):
    """Why the row being read is unusable. The reader, which knows the place, turns it into a `Problem`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def at(self, file: Path | str, line: int, id: object = None) -> Problem:
        printable = isinstance(id, str) and not has_bad_bytes(id)
        name = _SURROGATE.sub("\ufffd", str(file))
        return Problem(name, line, str(id) if printable else None, self.reason, str(self))


def has_bad_bytes(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def string(value: object, field: str) -> str:
    if not isinstance(value, str):
        nested = value is None or isinstance(value, list | dict)
        remedy = "Write one string" if nested else "Put it in quotes, or in a spreadsheet format it as text"
        raise BadRow("wrong_type", f"'{field}' is {_described(value)}, but must be a string. {remedy}.")
    if has_bad_bytes(value):
        raise BadRow(
            "bad_encoding",
            f"'{field}' is {shown(value)}, which is not valid UTF-8. Save the file as UTF-8 "
            "(in Excel, as 'CSV UTF-8').",
        )
    return value


def label(value: object, field: str) -> str | None:
    """An id, a speaker or a language. Corpora often number these, so a whole number will do."""
    if value is None or (type(value) is float and math.isnan(value)):  # NaN is pandas's empty cell.
        return None
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    # Composed, or one speaker typed on two systems would count as two.
    return unicodedata.normalize("NFC", string(value, field).strip()) or None


def seconds(value: object, field: str, *, decimal_comma: bool = False) -> float | None:
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).strip()  # Full-width digits, no-break spaces.
    if value is None or value == "":
        return None
    try:
        number = _parse_seconds(value, field, decimal_comma) if isinstance(value, str) else value
        if isinstance(number, int | float) and not isinstance(number, bool) and 0 <= float(number) < math.inf:
            return float(number)
    except (ValueError, OverflowError):
        pass
    raise BadRow(
        "bad_number",
        f"'{field}' is {_described(value)}, but must be seconds, 0 or more. Write a number such as 4.25.",
    )


def _parse_seconds(text: str, field: str, decimal_comma: bool) -> float:
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, rest = clock.groups("0")
        return 3600 * int(hours) + 60 * int(minutes) + float(rest.replace(",", "."))
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    elif not decimal_comma and _THOUSANDS_OR_DECIMAL.fullmatch(text):
        readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise BadRow("bad_number", f"'{field}' is '{text}', which may mean {readings}. Write one of those.")
    return float(text.replace(",", "."))


def channel(value: object, field: str) -> int | None:
    written = str(value).strip()
    if value is None or not written:
        return None
    if re.fullmatch(r"[0-9]{1,5}(\.0+)?", written):
        return int(float(written))
    raise BadRow(
        "bad_number",
        f"'{field}' is {_described(value)}, but must be one channel's number, counted from 0. "
        "Leave it out to mix the channels down.",
    )


def _described(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"the number {shown(value)}"
    if isinstance(value, list | dict):
        return f"the {'list' if isinstance(value, list) else 'object'} {shown(value)}"
    return shown(value) if isinstance(value, str) else f"the {type(value).__name__} {shown(str(value))}"
