"""Excel workbooks. A row's line is its number in the sheet."""

import datetime
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import openpyxl

from harken.data.formats import limits
from harken.data.formats.columns import listed, roles_of
from harken.data.formats.header import Cells, header_rank, is_blank, names_in, no_header, rows_under
from harken.data.formats.paths import anchor
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.values import BadRow
from harken.errors import HarkenError

# openpyxl has no error of its own for a damaged file: it raises whatever the damage leads to.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, ParseError),
    *(EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError),
)


def read_workbook(path: Path, reading: Reading) -> Rows:
    try:
        _check_contents(path)
        with ExitStack() as stack:
            yield from anchor(_rows(_Workbook(path, stack), path, reading), path, reading)
    except _DAMAGE as error:
        raise HarkenError(f"{path} is a damaged workbook ({error}). Save it again as .xlsx or CSV.") from None


def _check_contents(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise HarkenError(
                f"{path} is a zip archive but not an .xlsx workbook. Unpack it and name the folder, "
                "or if it is a spreadsheet, save it as .xlsx or CSV."
            )
        # zipfile never reads past a member's stated size, so the statement can be trusted.
        size = sum(member.file_size for member in archive.infolist())
    if size > (limit := min(limits.WORKBOOK_BYTES, limits.unpacked_bytes(path.stat().st_size))):
        raise HarkenError(f"{path} unpacks to {size:,} bytes, past the limit of {limit:,}. Save it as CSV.")


class _Workbook:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path = path
        self._stack = stack
        self._book = self._open(results=False)
        self.titles: list[str] = [sheet.title for sheet in self._book.worksheets]

    def rows(self, title: str) -> Iterator[tuple[int, list[Any]]]:
        """A cell with no usable value is a `BadRow`, which matters only if its column is read."""
        results = None  # A second pass, since openpyxl gives either formulas or their results.
        for number, cells in enumerate(_cells_of(self._book[title]), 1):
            if any(cell.data_type == "f" for cell in cells):
                results = results or enumerate(_cells_of(self._open(results=True)[title]), 1)
                computed = next(row for at, row in results if at == number)
                yield (
                    number,
                    [_value(new, old.data_type == "f") for old, new in zip(cells, computed, strict=True)],
                )
            else:
                yield number, [_value(cell, False) for cell in cells]

    def _open(self, *, results: bool) -> Any:
        with warnings.catch_warnings(action="ignore"):  # They concern styles and other things not read here.
            file = self._stack.enter_context(self._path.open("rb"))
            book = openpyxl.load_workbook(file, read_only=True, data_only=results)
        return self._stack.enter_context(closing(book))


def _cells_of(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some writers state too few rows, and openpyxl would stop there.
    return iter(sheet.iter_rows())


def _value(cell: Any, is_formula: bool) -> Any:
    if cell.data_type == "e":
        return BadRow(
            "bad_cell", f"Cell {cell.coordinate} holds the error {cell.value}. Type its value again."
        )
    if is_formula and cell.value is None and cell.data_type == "n":
        return BadRow(
            "bad_cell", f"Cell {cell.coordinate} is a formula with no result. Open the workbook and save it."
        )
    return "" if cell.value is None else cell.value


def _rows(book: _Workbook, path: Path, reading: Reading) -> Rows:
    tops = {title: list(islice(book.rows(title), limits.LINES_ABOVE_HEADER + 1)) for title in book.titles}
    ranks = {title: max((header_rank(cells) for _, cells in top), default=0) for title, top in tops.items()}
    best = max(ranks.values(), default=0)
    if not best:
        raise no_header(path, next((cells for _, cells in chain(*tops.values()) if not is_blank(cells)), []))
    title, *others = (title for title, rank in ranks.items() if rank == best)
    if others:
        raise HarkenError(
            f"{path} lists utterances on several sheets: {listed([title, *others])}. "
            "Save each sheet that you want as a file of its own."
        )
    if len(book.titles) > 1:
        reading.note(f"{path}: only the sheet '{title}' is read.")
    start, header = next((number, cells) for number, cells in tops[title] if header_rank(cells) == best)
    return rows_under(header, _body(islice(book.rows(title), start, None), header), path, reading)


def _body(rows: Iterator[tuple[int, list[Any]]], header: Cells) -> Iterator[tuple[int, Cells | BadRow]]:
    names = names_in(header)
    column = {role: names.index(name) for role, name in roles_of(names).items()}
    times = [column[role] for role in ("offset", "end", "duration") if role in column]
    for number, cells in rows:
        # In a sheet no cell can shift its neighbours, so remarks beside the table do no harm.
        cells = (cells + [""] * len(names))[: len(names)]
        for index in times:
            if isinstance(cells[index], datetime.time | datetime.timedelta):
                cells[index] = str(cells[index])
        yield number, next((cells[i] for i in column.values() if isinstance(cells[i], BadRow)), cells)
