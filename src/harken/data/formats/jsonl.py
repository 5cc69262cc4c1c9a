"""JSON Lines, and the same objects in one JSON array or spread over several lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from harken.data.formats import limits
from harken.data.formats.lines import BOM, open_text, read_lines
from harken.data.formats.values import BadRow, shown
from harken.errors import HarkenError

Objects = Iterator[tuple[int, dict[str, Any] | BadRow]]

_CHUNK = 2**18
_BETWEEN = re.compile(rf"[\s,{BOM}]*")
_BETWEEN_OR_BRACKET = re.compile(rf"[\s,\[\]{BOM}\x1a]*")
_DOCUMENT = re.compile(rf'[\s{BOM}]*(\[\s*(\{{|\]\s*\Z)|\{{[ \t]*\n\s*")')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if record[key] is not value and record[key] != value:
                raise BadRow("repeated_field", f"The row has {shown(key)} twice. Remove or rename one.")
    return record


# Not strict, so that a tab typed inside a string is just a tab.
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def read_objects(path: Path) -> Objects:
    """Each object with the line on which it starts, or the reason why that line holds none."""
    with open_text(path) as stream:
        head = stream.read(_CHUNK)
        if _DOCUMENT.match(head):
            yield from _objects_in_document(head, stream, path)
            return
    for number, line in read_lines(path):
        position = 0
        # A line holds two objects where a file without a last line break was joined to another.
        while (position := _skip(_BETWEEN, line, position)) < len(line):
            try:
                value, position = _DECODER.raw_decode(line, position)
                yield number, _as_object(value)
                if not isinstance(value, dict):
                    break
            except (BadRow, ValueError, RecursionError) as error:
                yield number, _explained(error)
                break


def _objects_in_document(text: str, stream: TextIO, path: Path) -> Objects:
    """After a syntax error nobody can tell where the next row starts, so it ends the whole file."""
    position, line, open_arrays = 0, 1, 0
    while True:
        start = _skip(_BETWEEN_OR_BRACKET, text, position)
        line += text.count("\n", position, start)
        open_arrays += text.count("[", position, start) - text.count("]", position, start)
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (BadRow, RecursionError) as error:
            raise HarkenError(f"{path}:{line}: {_explained(error)}") from None
        except ValueError as error:
            rest = text[start:]
            if len(rest) <= limits.LINE_CHARACTERS and (more := stream.read(max(_CHUNK, len(rest)))):
                text, position = rest + more, 0
                continue
            if not rest and not open_arrays:
                return
            raise HarkenError(_broken_document(error, text, start, f"{path}:{line}")) from None
        yield line, _as_object(value)
        line += text.count("\n", start, position)


def _broken_document(error: ValueError, text: str, start: int, place: str) -> str:
    if start == len(text):
        return f"{place}: the JSON array is never closed, so the file may be cut short. Copy it again."
    cut_off = "Unterminated" in str(error) or getattr(error, "pos", 0) > start + limits.LINE_CHARACTERS - 10
    if cut_off and len(text) - start > limits.LINE_CHARACTERS:
        return f"{place}: the object is longer than the limit of {limits.LINE_CHARACTERS:,} characters."
    near = text[getattr(error, "pos", start) :][:30]
    return (
        f"{place}: the object that starts here is not valid JSON ({getattr(error, 'msg', error)}, "
        f"at {shown(near)}). Mend it, or write one object on each line."
    )


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _as_object(value: Any) -> dict[str, Any] | BadRow:
    if isinstance(value, dict):
        return value
    return BadRow(
        "bad_json",
        f'The row is {shown(value)}, but must be an object such as {{"audio_filepath": ..., "text": ...}}.',
    )


def _explained(error: Exception) -> BadRow:
    if isinstance(error, BadRow):
        return error
    if isinstance(error, RecursionError):
        return BadRow("bad_json", "The row is nested hundreds of levels deep, past the limit. Flatten it.")
    cause = str(error).partition(";")[0]
    if isinstance(error, json.JSONDecodeError):
        cause = (
            f"{error.msg.removesuffix(' at')} at column {error.pos + 1}, {shown(error.doc[error.pos :][:30])}"
        )
        if error.doc[: error.pos + 1].replace(" ", "").endswith((",}", ",]")):
            cause = "a comma follows the last item"
    return BadRow("bad_json", f"The line is not valid JSON ({cause}). Write one whole object on each line.")
