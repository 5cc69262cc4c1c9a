"""What CSV files and workbooks share: a header, perhaps under a title, and rows of cells beneath it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from harken.data.formats.columns import NAMES, fold, listed, repeated_name, roles_of
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.records import RecordReader
from harken.data.formats.values import BadRow, shown
from harken.errors import HarkenError

Cells = Sequence[Any]


def header_rank(cells: Cells) -> int:
    """0 for a row that is no header, 1 if it names an audio column, and 2 if it names a text column too."""
    roles = roles_of(names_in(cells))
    return 0 if "audio" not in roles and "features" not in roles else 2 if "text" in roles else 1


def names_in(cells: Cells) -> tuple[str, ...]:
    return tuple("" if cell is None else str(cell).strip() for cell in cells)


def is_blank(cells: Cells) -> bool:
    return not any(cell is not None and str(cell).strip() for cell in cells)


def no_header(path: Path, first_row: Cells) -> HarkenError:
    return HarkenError(
        f"{path} is in no known corpus format. As a table, it starts with {listed(names_in(first_row))}, "
        "and no column is named for the audio. Add a header row such as audio_filepath,text; "
        "docs/formats.md lists the other names and formats."
    )


def rows_under(
    header: Cells,
    body: Iterable[tuple[int, Cells | BadRow]],
    path: Path,
    reading: Reading,
    *,
    decimal_comma: bool = False,
) -> Rows:
    names = names_in(header)
    roles = roles_of(names)
    _check_names(names, path, reading)
    used = {name: names.index(name) for name in roles.values()}
    width = max(index for index, name in enumerate(names) if name) + 1
    first, folded_first = next(iter(used.values())), fold(next(iter(used)))
    reader = RecordReader(path, reading, decimal_comma=decimal_comma)
    reader.notice_unread_start(names)
    # A spreadsheet that opens and saves a transcript with an unquoted comma adds a column with no name.
    last = width if names[width - 1] == roles.get("text") else len(names)

    for number, cells in body:
        if isinstance(cells, BadRow):
            yield cells.at(path, number)
        elif is_blank(cells):
            continue
        elif len(cells) < width or not is_blank(cells[last:]):
            yield _ragged(cells, names[:last]).at(path, number)
        elif len(str(cells[first])) < 32 and fold(str(cells[first])) == folded_first and header_rank(cells):
            # The header of a second file that was joined on.
            if [fold(name) for name in names_in(cells[:width])] != [fold(name) for name in names[:width]]:
                raise HarkenError(
                    f"{path}:{number}: a second header has other columns than the first. "
                    "Keep the two tables in separate files."
                )
        else:
            yield reader({name: cells[index] for name, index in used.items()}, number)


def _check_names(names: tuple[str, ...], path: Path, reading: Reading) -> None:
    if name := repeated_name(names):
        raise HarkenError(f"{path} has two columns named '{name}'. Remove or rename one.")
    text = roles_of(names).get("text")
    if text is None and reading.need_text:
        raise HarkenError(
            f"{path} has no column of transcripts; its columns are {listed(names)}. "
            f"Name one of them {', '.join(NAMES['text'].split()[:5])}."
        )
    if text and (other := roles_of(tuple(name for name in names if name != text)).get("text")):
        reading.note(f"{path}: the transcripts come from the column '{text}', not from '{other}'.")


def _ragged(cells: Cells, names: tuple[str, ...]) -> BadRow:
    remedy = (
        "Put a cell that holds the separator in quotes." if len(cells) > len(names) else "Add the others."
    )
    return BadRow(
        "bad_row",
        f"The header has {len(names)} cells and this row has {len(cells)}: {shown(cells)}. {remedy}",
    )
