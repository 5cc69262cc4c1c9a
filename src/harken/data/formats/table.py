"""CSV and TSV, which covers Common Voice and the metadata of a Hugging Face audio folder."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from harken.data.formats import limits
from harken.data.formats.columns import roles_of
from harken.data.formats.delimited import DELIMITERS, Dialect
from harken.data.formats.header import header_rank, is_blank, names_in, no_header, rows_under
from harken.data.formats.headless import read_headless
from harken.data.formats.lines import Lines, read_lines
from harken.data.formats.paths import anchor
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.values import BadRow
from harken.data.utterance import Utterance

Body = Iterator[tuple[int, list[str] | BadRow]]


def read_table(path: Path, reading: Reading) -> Rows:
    lines = read_lines(path, keep_blank=True)
    top = list(islice(lines, limits.LINES_ABOVE_HEADER + 1))
    # The best header wins, then the highest, then the one that has the most cells.
    choices = [
        (header_rank(cells), -index, len(cells), delimiter)
        for index, (_, line) in enumerate(top)
        for delimiter in DELIMITERS
        for cells in [Dialect(delimiter).split(line[:10_000])[0]]
    ]
    rank, above, _, delimiter = max(choices, default=(0, 0, 0, ","))
    if not rank:
        return read_headless(path, reading) or _refuse(path, top)

    number, line = top[-above]
    if skipped := [n for n, title in top[:-above] if not is_blank(title.split(delimiter))]:
        reading.note(
            f"{path}: the header is on line {number}; the text above it, from line {skipped[0]}, is skipped."
        )
    return _read_under(line, delimiter, chain(top[-above + 1 :], lines), path, reading)


def _read_under(line: str, delimiter: str, lines: Lines, path: Path, reading: Reading) -> Rows:
    header = Dialect(delimiter).split(line)[0]
    names = names_in(header)
    common_voice = {"client_id", "path", "sentence"} <= {name.lower() for name in names}
    # Some releases of Common Voice quote a sentence that holds a quote, and the others quote nothing.
    dialect = Dialect(delimiter, keeps_speech_marks=common_voice and delimiter == "\t" and '"' not in line)

    body = dialect.rows(lines, len(header))
    if any(name != cell for name, cell in zip(names, header, strict=True) if name):
        body = _unpadded(body)
    if delimiter == "\t":
        body = _with_last_tabs(body, names)
    rows = rows_under(header, body, path, reading, decimal_comma=delimiter == ";")
    if not common_voice:
        return anchor(rows, path, reading)
    clips = path.parent / "clips"
    return anchor(_with_mp3_suffix(rows), path, reading, home=clips if clips.is_dir() else None)


def _unpadded(body: Body) -> Body:
    """Spaces round the header's names show that the spaces round each cell are layout, too."""
    for number, cells in body:
        yield number, [cell.strip(" ") for cell in cells] if isinstance(cells, list) else cells


def _with_last_tabs(body: Body, names: tuple[str, ...]) -> Body:
    """Editors trim the tabs of empty cells from the end of a line."""
    roles = roles_of(names)
    needed = max(names.index(roles[role]) for role in ("audio", "features", "text") if role in roles) + 1
    for number, cells in body:
        if isinstance(cells, list) and needed <= len(cells) < len(names):
            cells += [""] * (len(names) - len(cells))
        yield number, cells


def _with_mp3_suffix(rows: Rows) -> Rows:
    """The first releases of Common Voice name their clips without one."""
    for row in rows:
        if isinstance(row, Utterance) and "." not in row.source.path:
            row = replace(row, source=replace(row.source, path=f"{row.source.path}.mp3"))
        yield row


def _refuse(path: Path, top: list[tuple[int, str]]) -> Rows:
    for _, line in top:
        if line.strip():
            raise no_header(path, Dialect(max(DELIMITERS, key=line.count)).split(line[:10_000])[0])
    return iter(())
