"""Splits CSV and TSV lines into cells, without ever letting a stray quote swallow the rows below it.

The `csv` module cannot be used: it reads on from an open quote to the next one, wherever that is, and
Common Voice has sentences that open a quote and never close it.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from harken.data.formats import limits
from harken.data.formats.lines import Lines
from harken.data.formats.listing import is_audio
from harken.data.formats.values import BadRow, shown

DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_OPEN_TO_THE_END = re.compile(r' *"(?:[^"]|"")*+\Z')


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    keeps_speech_marks: bool = False
    """Whether a cell such as `"Hello."`, which needed no quoting, keeps its quotes as text."""

    @cached_property
    def _quoted_cell(self) -> re.Pattern[str]:
        return re.compile(rf' *"((?:[^"]|"")*+)" *(?={re.escape(self.delimiter)}|\Z)')

    @cached_property
    def _well_formed(self) -> re.Pattern[str]:
        delimiter = re.escape(self.delimiter)
        cell = rf'(?> *"(?:[^"]|"")*+" *|(?! *")[^{delimiter}\n]*)'
        return re.compile(rf"{cell}(?:{delimiter}{cell})*+")

    def split(self, line: str) -> tuple[list[str], bool]:
        """The cells, and whether a quote is left open. A cell that is not properly quoted is plain text."""
        if '"' not in line:
            return line.split(self.delimiter), False
        cells, position, left_open = [], 0, False
        while position <= len(line):
            if quoted := self._quoted_cell.match(line, position):
                end, inner = quoted.end(), quoted[1]
                spoken = self.keeps_speech_marks and '""' not in inner and "\n" not in inner
                cells.append(quoted[0] if spoken else inner.replace('""', '"'))
            else:
                end = found if (found := line.find(self.delimiter, position)) >= 0 else len(line)
                left_open = left_open or bool(_OPEN_TO_THE_END.match(line, position))
                cells.append(line[position:end])
            position = end + 1
        return cells, left_open

    def rows(self, lines: Lines, width: int) -> Iterator[tuple[int, list[str] | BadRow]]:
        """Each row with the line on which it starts. `lines` includes the blank ones."""
        ahead: deque[tuple[int, str]] = deque()
        while entry := ahead.popleft() if ahead else next(lines, None):
            number, line = entry
            cells, left_open = self.split(line)
            if left_open:
                ahead.extend(islice(lines, limits.LINES_IN_CELL - len(ahead)))
                if joined := self._continued(line, ahead, width):
                    cells = joined
                elif self.delimiter in ",;":  # Tabs and bars are often written with no quoting at all.
                    yield number, _never_closed(line)
                    continue
            if len(cells) < width == line.count(self.delimiter) + 1 and self.delimiter == "\t":
                cells = line.split("\t")  # One cell opened a quote, and a later one happened to end in one.
            yield number, cells

    def _continued(self, row: str, ahead: deque[tuple[int, str]], width: int) -> list[str] | None:
        """The cells, if the open quote starts a cell of several lines; those lines then leave `ahead`."""
        has_audio = self._names_audio(row)
        for count, (_, line) in enumerate(ahead, 1):
            if self._is_own_row(line, has_audio, width) or len(row) > limits.LINE_CHARACTERS:
                return None
            row += "\n" + line
            if '"' in line and self._well_formed.fullmatch(row):
                cells = self.split(row)[0]
                if any(cell.strip() for cell in cells[width:]) or len(cells) < width:
                    return None
                for _ in range(count):
                    ahead.popleft()
                return cells
        return None

    def _is_own_row(self, line: str, audio_came: bool, width: int) -> bool:
        if self._names_audio(line):
            # The line that ends a cell may hold its row's audio, but only after the closing quote.
            return audio_came or self._names_audio(line.partition('"')[0])
        return not audio_came and self.delimiter == "\t" and line.count("\t") + 1 >= width

    def _names_audio(self, line: str) -> bool:
        return any(is_audio(cell.strip('" ')) for cell in line.split(self.delimiter))


def _never_closed(line: str) -> BadRow:
    return BadRow(
        "bad_row",
        f"{shown(line)} opens a quote that never closes. Close it, and write a quote inside a cell twice.",
    )
