"""Lists that have no header: of tar shards, of audio paths with or without text, or LJSpeech's."""

from itertools import islice
from pathlib import Path

from harken.data.formats.delimited import DELIMITERS, Dialect
from harken.data.formats.header import rows_under
from harken.data.formats.lines import read_lines
from harken.data.formats.listing import is_audio
from harken.data.formats.ljspeech import read_ljspeech
from harken.data.formats.paths import anchor
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.shards import read_shard_list
from harken.data.formats.values import shown
from harken.errors import HarkenError


def read_headless(path: Path, reading: Reading) -> Rows | None:
    """None if the first line is of none of these kinds."""
    top = [line.strip() for _, line in islice(read_lines(path), 1)]
    if not top:
        return None
    first = top[0]
    if first.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return read_shard_list(path, reading)
    for delimiter in DELIMITERS:
        cells = Dialect(delimiter).split(first)[0]
        if len(cells) > 1 and is_audio(cells[0].strip()):
            return _read_audio_and_text(path, cells, delimiter, reading)
    if is_audio(first):
        return _read_audio_list(path, reading)
    return read_ljspeech(path, reading)


def _read_audio_and_text(path: Path, first: list[str], delimiter: str, reading: Reading) -> Rows:
    if len(first) > 2 or first[1].strip().replace(".", "", 1).isdigit():
        example = delimiter.join(["audio_filepath", "speaker", "text"])
        raise HarkenError(
            f"{path} has no header, so nothing says which of {shown(first)} is the transcript. "
            f"Add a first line that names the columns, such as {example!r}."
        )
    body = Dialect(delimiter).rows(read_lines(path, keep_blank=True), 2)
    return anchor(rows_under(["audio_filepath", "text"], body, path, reading), path, reading)


def _read_audio_list(path: Path, reading: Reading) -> Rows:
    if reading.need_text:
        raise HarkenError(
            f"{path} lists audio but no transcripts. Make it a table with the header audio_filepath,text."
        )
    body = ((number, [line]) for number, line in read_lines(path))
    return anchor(rows_under(["audio_filepath"], body, path, reading), path, reading)
