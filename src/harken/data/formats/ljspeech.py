"""LJSpeech's layout: `ID|TEXT|NORMALISED TEXT` with no header, and the audio at `wavs/ID.wav`."""

import re
from itertools import islice
from pathlib import Path

from harken.audio.source import Source
from harken.data.formats import limits, values
from harken.data.formats.columns import roles_of
from harken.data.formats.delimited import Dialect
from harken.data.formats.lines import read_lines
from harken.data.formats.listing import Listing
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.values import BadRow, shown
from harken.data.utterance import Utterance
from harken.errors import HarkenError

_ROW = re.compile(r"(?!sep=)[^|]+\|.*[^\s|]")


def read_ljspeech(path: Path, reading: Reading) -> Rows | None:
    """None if the file does not start like this format."""
    top = list(islice(read_lines(path), limits.LINES_ABOVE_HEADER + 1))
    folders = [Listing.of(path.parent / name) for name in ("wavs", "wav", ".")]
    audio = next((folder for folder in folders if folder.audio_by_stem), folders[0])
    reading.depends_on += [folder.path for folder in folders[: folders.index(audio) + 1]]

    rows = [(number, line) for number, line in top if _ROW.match(line)]
    # A bar in a line of prose is too little to go by.
    starts_with_id = bool(rows) and rows[0] == top[0] and " " not in _cells(top[0][1])[0]
    if not starts_with_id and not any(_cells(line)[0] in audio.audio_by_stem for _, line in rows):
        return None
    start, first = rows[0][0], _cells(rows[0][1])
    if len(first) not in (2, 3) or roles_of(tuple(first)).keys() >= {"id", "text"}:
        return None
    if start > top[0][0]:
        reading.note(f"{path}: the rows start on line {start}; the text above them is skipped.")
    if len(first) == 3:
        _refuse_labels(path, [_cells(line) for _, line in rows])
        reading.note(f"{path}: the transcripts come from the third column, where numbers are spelled out.")
    return _rows(path, start, audio)


def _refuse_labels(path: Path, rows: list[list[str]]) -> None:
    """Corpora of several voices often keep the speaker where LJSpeech has its normalised text."""
    rows = [cells for cells in rows if len(cells) == 3]
    if 2 * sum(len(cells[2]) for cells in rows) < sum(len(cells[1]) for cells in rows):
        raise HarkenError(
            f"{path} looks like LJSpeech's ID|TEXT|NORMALISED TEXT, but its third column, as in "
            f"{shown(rows[0][2])}, is too short to be the transcript. Remove that column, or write each "
            "audio file's path in the first and add the header audio_filepath|text|speaker."
        )


def _cells(line: str) -> list[str]:
    """The original quotes nothing, and many of its lines open a quote that a later one closes."""
    cells = Dialect("|").split(line)[0] if line.startswith('"') else line.split("|")
    cells = [cell.strip(" ") for cell in cells]
    while len(cells) > 2 and not cells[-1]:
        cells.pop()
    return cells


def _rows(path: Path, start: int, audio: Listing) -> Rows:
    width = 0
    for number, line in read_lines(path):
        cells = _cells(line)
        if number < start or not any(cells):
            continue
        id, width = cells[0], width or len(cells)
        try:
            if not id or not 2 <= len(cells) <= width:
                layout = "|".join(["ID", "TEXT", "NORMALISED TEXT"][:width])
                raise BadRow("bad_row", f"{shown(line)} must be {layout}, as the first row is. Mend it.")
            source = Source(audio.audio_path(values.string(id, "id"), ".wav"))
            yield Utterance(id, values.string(cells[-1], "text"), source, str(path), number)
        except BadRow as fault:
            yield fault.at(path, number, id or None)
