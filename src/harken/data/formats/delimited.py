"""CSV and TSV, which covers Common Voice and Hugging Face's audio folders; and what any table shares."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from harken.data.formats.fields import NAMES, fold, listed, repeated_name, roles_of
from harken.data.formats.records import RecordReader
from harken.data.listing import is_audio
from harken.data.manifest import is_guarded, unguarded
from harken.data.paths import resolve_paths
from harken.data.reading import MAX_TITLE_LINES, File, Reading, Rows
from harken.data.utterance import BadRow, Utterance, shown
from harken.errors import HarkenError
from harken.textfiles import MAX_LINE_CHARACTERS, read_lines

Cells = Sequence[Any]
Body = Iterator[tuple[int, Cells]]

DELIMITERS = "\t,;|"
_FILE_NAME = re.compile(r"\S\.[A-Za-z]\w{1,4}$")


def read(file: File, reading: Reading) -> Rows | None:
    path, lines = file.path, dict(file.top)
    start, header = find_header((number, _split(line, delimiter_of(line))) for number, line in file.top)
    if not header:
        return _read_without_header(file, reading) if lines else None
    delimiter = delimiter_of(lines[start])
    if any(line.strip(f'{delimiter} "') for number, line in file.top if number < start):
        reading.note(f"{path}: the header is on line {start}, and the text above it is skipped.")
    spontaneous = {"clientid", "audiofile", "transcription"} <= set(map(fold, header))
    common_voice = spontaneous or {"clientid", "path", "sentence"} <= set(map(fold, header))
    # Spaces round the header's names show that the spaces round each cell are layout, too.
    padded = any(cell != cell.strip() for cell in lines[start].split(delimiter))
    body = read_cells(path, delimiter, start, padded=padded, usually_bare=common_voice)
    next(body)
    if delimiter == "\t":
        body = _with_last_tabs(body, names_in(header))
    if is_guarded(names_in(header)):
        body = ((number, list(map(unguarded, cells))) for number, cells in body)
    rows = read_table(header, body, path, reading, decimal_comma=delimiter == ";")
    if common_voice:
        rows = _from_common_voice(rows, needs_words=spontaneous and reading.need_text)
    return resolve_paths(rows, path, reading)


def read_cells(
    path: Path, delimiter: str, start: int = 1, *, padded: bool = False, usually_bare: bool = False
) -> Body:
    """Each row from the line `start` on, with the line on which it begins.

    Commas and semicolons come with CSV's quoting. Tabs and bars are as often written bare, with quotes as
    plain text. `usually_bare` says that this kind of file is, unless it has a doubled quote.
    """
    bare = delimiter in "\t|" and not _is_quoted(path, delimiter, start, padded, usually_bare)
    return _parse(path, delimiter, start, padded, csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL)


def _parse(path: Path, delimiter: str, start: int, padded: bool, quoting: Any = csv.QUOTE_MINIMAL) -> Body:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))  # Hours of speech need it.
    lines = (f"{line}\n" for at, line in read_lines(path, keep_blank=True, strict=False) if at >= start)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)
    number = start
    try:
        for cells in reader:
            if start + reader.line_num > number + 1 and _swallows_rows(cells, delimiter):
                raise csv.Error("a quote opens here, and the rows below are inside it")
            yield number, [cell.strip(" ") for cell in cells] if padded else cells
            number = start + reader.line_num
    except csv.Error as error:
        raise HarkenError(
            f"{path}:{number}: the row is not valid CSV ({error}). Close the quote at the end of its cell, "
            "and write a quote inside a cell twice."
        ) from None


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether each line of a row has a row's cells and names audio in the same column, as rows do."""
    lines = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if line]
    columns = list(zip(*lines, strict=False))
    are_rows = len(lines) > 1 and len(columns) >= max(2, len(cells))
    return are_rows and any(all(map(is_audio, column)) for column in columns)


def _is_quoted(path: Path, delimiter: str, start: int, padded: bool, usually_bare: bool) -> bool:
    try:
        deque(_parse(path, delimiter, start, padded), maxlen=0)
    except HarkenError:
        return False
    lines = (line for _, line in read_lines(path, strict=False))
    return not usually_bare or any('""' in line or line[0] == '"' for line in lines)


def delimiter_of(line: str) -> str:
    """The one that makes the line the best header, or else the most cells."""
    return max(DELIMITERS, key=lambda mark: (header_rank(_split(line, mark)), line.count(mark)))


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _read_without_header(file: File, reading: Reading) -> Rows | None:
    """A list of audio paths, each with a transcript or all without."""
    path, (start, line) = file.path, file.top[0]
    marks = (mark for mark in DELIMITERS if mark in line and is_audio(_split(line, mark)[0].strip()))
    if delimiter := next(marks, ""):
        first = _split(line, delimiter)
        if any(first[2:]) or "".join(first[1:]).strip().replace(".", "", 1).isdigit():
            example = delimiter.join(["audio", "speaker", "text"])
            raise HarkenError(
                f"{path} has no header, so nothing says which of {shown(first)} is the transcript. Add a "
                f"first line that names the columns, such as {example!r}."
            )
        body = read_cells(path, delimiter, start, padded=line.partition(delimiter)[2].startswith(" "))
        header = ["audio", "text"]
    elif not is_audio(line.strip()):
        return None
    elif reading.need_text:
        raise HarkenError(f"{path} lists audio but no transcripts. Add them, under the header audio,text.")
    else:
        header, body = ["audio"], ((at, [line]) for at, line in read_lines(path, strict=False))
    return resolve_paths(read_table(header, body, path, reading), path, reading)


def _with_last_tabs(body: Body, names: tuple[str, ...]) -> Body:
    """Editors trim the tabs of empty cells from the end of a line."""
    roles = roles_of(names)
    needed = max(names.index(roles[role]) for role in ("audio", "features", "text") if role in roles) + 1
    for number, cells in body:
        yield number, [*cells, *[""] * (len(names) - len(cells))] if len(cells) >= needed else cells


def _from_common_voice(rows: Rows, needs_words: bool) -> Rows:
    for row in rows:
        if isinstance(row, Utterance) and "." not in row.source.path:  # As in the first releases.
            row = replace(row, source=replace(row.source, path=f"{row.source.path}.mp3"))
        if isinstance(row, Utterance) and row.prompt:  # What the speaker was asked, and no text for a model.
            row = replace(row, prompt=None, fields={**row.fields, "question": row.prompt})
        if isinstance(row, Utterance) and needs_words and not row.text:  # It is speech, and not silence.
            row = row.problem("missing_text", "The clip has not been transcribed. Transcribe or remove it.")
        yield row


def names_in(cells: Cells) -> tuple[str, ...]:
    return tuple("" if cell is None else str(cell).strip() for cell in cells)


def header_rank(cells: Cells) -> int:
    """0 for a row that is no header, 1 if it names an audio column, and 2 if it names a text column too."""
    roles = roles_of(names := names_in(cells))
    if "audio" not in roles and "features" not in roles:
        return 0
    # A row that names a recording is a row of data, whichever words its transcript has.
    if any(is_audio(part.strip('" ')) for name in names for part in re.split(f"[{DELIMITERS}]", name)):
        return 0
    return 2 if "text" in roles else 1


def find_header(top: Iterable[tuple[int, Cells]]) -> tuple[int, Cells]:
    """The header among a table's first rows, with its number. No cells if there is none."""
    found: tuple[int, Cells] = 0, ()
    for index, ((number, cells), (_, below)) in enumerate(pairwise(chain(top, [(0, ())]))):
        if (rank := header_rank(cells)) == 2:
            return number, cells
        # A lone `file` or `path` may be anyone's word, unless it comes first or has files beneath it.
        comes_first = index == 0 and header_rank(cells[:1])
        if rank and not found[1] and (comes_first or any(map(_FILE_NAME.search, names_in(below)))):
            found = number, cells
    return found


def no_header(path: Path, first_row: Cells) -> HarkenError:
    return HarkenError(
        f"{path} is in no known corpus format. As a table, it starts with {listed(names_in(first_row))}, "
        f"and no column is named for the audio within {MAX_TITLE_LINES:,} rows of the top. Start it with a "
        "header such as audio_filepath,text; docs/formats.md lists the other names and formats."
    )


def read_table(header: Cells, body: Body, path: Path, reading: Reading, decimal_comma: bool = False) -> Rows:
    names = names_in(header)
    roles = roles_of(names)
    check_columns(names, path, reading)
    reader = RecordReader(path, reading, decimal_comma=decimal_comma)
    audio = names.index(roles.get("audio") or roles["features"])
    width = max(index for index, name in enumerate(names) if name) + 1
    # A spreadsheet that opens and saves a transcript with an unquoted comma adds a column with no name.
    last = width if names[width - 1] == roles.get("text") else len(names)

    for number, cells in body:
        if not any(map(str.strip, map(str, cells))):
            continue
        if len(cells) < width or (len(cells) > last and any(names_in(cells[last:]))):
            remedy = "Quote a cell that holds the separator" if len(cells) > last else "Add the others"
            counts = f"The header has {last} cells and this row has {len(cells)}"
            yield BadRow("bad_row", f"{counts}: {shown(cells)}. {remedy}.").at(path, number)
        elif "." in str(cells[audio]) or not header_rank(cells):
            yield reader(dict(zip(names, cells, strict=False)), number)
        elif list(map(fold, names_in(cells[:width]))) != list(map(fold, names[:width])):  # Two joined files.
            raise HarkenError(
                f"{path}:{number}: a second header has other columns than the first. "
                "Keep the two tables in separate files."
            )


def check_columns(names: tuple[str, ...], path: Path, reading: Reading) -> None:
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
