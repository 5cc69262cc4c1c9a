"""`--where` and `--limit`: the rows that a user asks for, by their fields. The others are not lost data."""

import json
import logging
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from harken.audio.reading import AudioError, clip_seconds
from harken.data.formats.fields import fold, roles_of
from harken.data.formats.values import readings
from harken.data.reading import Reading, Rows, Selection
from harken.data.utterance import DescribedProblem, Problem, Utterance, examples, shown
from harken.errors import HarkenError, suggest

log = logging.getLogger(__name__)

Row = TypeVar("Row")
Labels = Mapping[str, Any]
"""A row's fields by name, with None where it has no value."""

UNKNOWN = object()
"""A value that could not be read. It meets every condition, so that the row's fault is still reported."""

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONDITION = re.compile(r"\s*(\S.*?)\s*(==|!=|<=|>=|=|<|>|(?<=\s)(?:not )?(?:in|contains)(?=\s))(.*)", re.S)
_SECOND_CONDITION = re.compile(r"\s(and|or|&&?|\|\|?)\s+\w+(\s*[=!<>]|\s+(not )?(in|contains)\s)", re.I)
_QUOTED = re.compile(r"""(['"])(.*)\1""", re.S)
_IN_QUOTES = re.compile(r"""(?<!\w)(['"]).*?\1(?!\w)""", re.S)
_LIST = re.compile(r"\[.*\]|\(.*\)", re.S)
_ITEM = re.compile(r"""(?:^|,)\s*('[^']*'(?=\s*(?:,|$))|"[^"]*"(?=\s*(?:,|$))|[^,]*)\s*""")
_DATE = re.compile(r"\d{4}-\d\d(-\d\d.*)?")
_NEVER_NUMBERS = "id", "speaker", "text", "reference", "hypothesis"


def as_text(value: Any) -> str:
    """A field's value as a user would type it. No value is the empty text."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    return unicodedata.normalize("NFC", text)


def as_number(value: Any) -> float | None:
    """None unless the value has just one reading: `1,234` has two."""
    numbers = readings(as_text(value))
    return numbers.pop() if len(numbers) == 1 and all(map(math.isfinite, numbers)) else None


def spelling_in(names: Collection[str], name: str) -> str | None:
    """The one of `names` that a user means by `name`, which may be a corpus's own, such as `client_id`."""
    if name in names:
        return name
    alike = (other for other in names if fold(other) == fold(name))
    return next(alike, None) or next((role for role in roles_of((name,)) if role in names), None)


def value_of(labels: Labels, name: str) -> Any:
    return labels.get(spelling_in(labels, name) or name)


@dataclass(frozen=True)
class Condition:
    written: str
    field: str
    operator: str
    values: tuple[str, ...]
    """Several only for `in`."""

    @classmethod
    def parse(cls, written: str) -> Self:
        match = _CONDITION.fullmatch(written)
        if not match or match[3].startswith(("=", "<", ">")):
            raise HarkenError(
                f"The condition {shown(written)} must be FIELD OP VALUE, as in 'duration < 10'. OP is one of "
                "==, !=, <, <=, >, >=, in, not in, contains and not contains. In a shell, put it in quotes."
            )
        field, sign, value = _unquoted(match[1]), match[2].replace("==", "="), match[3].strip()
        if _SECOND_CONDITION.search(_IN_QUOTES.sub("_", value)):
            raise HarkenError(
                f"{shown(written)} holds two conditions. Give each on its own, and a row must meet them all. "
                "For one of several values, write 'language in de,nl'. If it is one value, put it in quotes."
            )
        if sign in _ORDERS and as_number(value) is None and not _DATE.fullmatch(_unquoted(value)):
            raise HarkenError(f"In {shown(written)}, {sign} needs a number, or a date such as 2024-05-31.")
        items = value[1:-1] if _LIST.fullmatch(value) else value
        values = _ITEM.findall(items) if sign in ("in", "not in") else [value]
        return cls(written, field, sign, tuple(as_text(_unquoted(each)) for each in values))

    def holds(self, value: Any) -> bool | None:
        """None if it needs a number, and the value is something else. Of a list, any item may meet it."""
        if self.operator in _ORDERS:
            return value is not None and self._compare(value)
        meets = self._contains if self.operator.endswith("contains") else self._equals
        items = map(as_text, value if isinstance(value, list) else [value])
        found = any(meets(item, wanted) for item in items for wanted in self.values)
        return found != self.operator.startswith(("!", "not"))

    def _compare(self, value: Any) -> bool | None:
        if _DATE.fullmatch(limit := self.values[0]):
            day = as_text(value)[: len(limit)]
            return _ORDERS[self.operator](day, limit) if _DATE.fullmatch(day) else None
        number, bound = as_number(value), as_number(limit)
        return None if number is None or bound is None else _ORDERS[self.operator](number, bound)

    def _contains(self, text: str, wanted: str) -> bool:
        return wanted.casefold() in text.casefold()

    def _equals(self, text: str, wanted: str) -> bool:
        if text == wanted or spelling_in(_NEVER_NUMBERS, self.field):
            return text == wanted
        if wanted.lower() in ("true", "false"):  # Python, JSON and spreadsheets each have their own case.
            return text.lower() == wanted.lower()
        # Such as 007, or one with more digits than a float holds.
        is_code = re.match(r"0\d", text) or re.match(r"0\d", wanted) or (text + wanted).isdecimal()
        return not is_code and (number := as_number(wanted)) is not None and number == as_number(text)


def _unquoted(text: str) -> str:
    return match[2] if (match := _QUOTED.fullmatch(text.strip())) else text.strip()


def select(
    rows: Iterable[Row],
    selection: Selection,
    labels_of: Callable[[Row, str], Labels | None],
    name: str,
    warn: Callable[[str], None] = log.warning,
) -> Iterator[Row]:
    """The first `limit` rows that meet every condition. A field that no row has is an error.

    `labels_of` is given a row and the field that is wanted. It answers None if the row's fields are unknown.
    """
    conditions = list(map(Condition.parse, selection.where))
    names: set[str] = set()
    seen: dict[Condition, dict[str, None]] = {condition: {} for condition in conditions}
    warned: set[Condition] = set()

    def meets(row: Row, condition: Condition) -> bool:
        if (labels := labels_of(row, condition.field)) is None:
            return True
        names.update(key for key, value in labels.items() if value is not None)
        if (value := value_of(labels, condition.field)) is UNKNOWN:
            return True
        if value is not None and len(seen[condition]) < 10:
            seen[condition][shown(as_text(value))] = None
        if (holds := condition.holds(value)) is None and condition not in warned:
            warned.add(condition)
            warn(f"Rows with a value such as {shown(value)} cannot meet {shown(condition.written)}.")
        return bool(holds)

    count = total = 0
    for row in rows:
        total += 1
        # Each condition sees each row, so that a mistyped field shows behind a condition that fails.
        if all([meets(row, condition) for condition in conditions]) and count != selection.limit:  # noqa: C419
            count += 1
            yield row
        if count == selection.limit and all(seen.values()):
            return
    for field in (condition.field for condition in conditions if names):
        if not spelling_in(names, field):
            raise HarkenError(f"No row of {name} has the field '{field}'. {suggest(field, names)}")
    asked = " and ".join(shown(condition.written) for condition in conditions)
    if total and not count:
        found = "; ".join(f"'{it.field}' has values such as {examples(seen[it], 8)}" for it in conditions)
        raise HarkenError(f"No row of {name} meets {asked}: {found}.")
    if conditions:
        log.info(f"{count:,} of the {total:,} rows of {name} meet {asked}.")


def select_rows(rows: Rows, reading: Reading, name: str) -> Rows:
    def labels_of(row: Utterance | Problem, wanted: str) -> Labels | None:
        if isinstance(row, DescribedProblem):
            unknown = dict.fromkeys(("text", "duration", "audio", "offset", "channel"), UNKNOWN)
            return {"id": row.id or UNKNOWN, **unknown, **row.labels}
        if isinstance(row, Problem):
            return {"id": row.id} if row.id and spelling_in(["id"], wanted) else None
        source, seconds = row.source, row.source.duration or UNKNOWN
        if seconds is UNKNOWN and spelling_in(["duration"], wanted):
            reading.depends_on.append(Path(source.path))
            with suppress(AudioError):
                seconds = clip_seconds(source) or UNKNOWN
        place = {"audio": source.path, "offset": source.offset, "channel": source.channel}
        return {"id": row.id, "text": row.text, "duration": seconds, **place, **row.labels}

    for row in select(rows, reading.options, labels_of, name, reading.note):
        yield row.plain() if isinstance(row, DescribedProblem) else row
