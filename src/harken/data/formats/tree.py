"""Folders of audio with the text nearby: LibriSpeech's `*.trans.txt`, or a `.txt` beside each file."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from harken.audio.source import Source
from harken.data.formats import values
from harken.data.formats.lines import read_lines, read_transcript
from harken.data.formats.listing import Listing, is_audio, stem_of
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.values import BadRow, shown
from harken.data.utterance import Problem, Utterance
from harken.errors import HarkenError

CHAPTER_SUFFIX = ".trans.txt"
# In order of preference. LibriTTS writes the first, and forced aligners the last.
_TEXT_SUFFIXES = (".normalized.txt", ".txt", ".TXT", ".lab")
_SAMPLE_RANGE = re.compile(r"\A\d+ \d+ ")


def has_transcripts(listing: Listing) -> bool:
    names = set(listing.files)
    return any(
        name.endswith(CHAPTER_SUFFIX) or (is_audio(name) and _text_beside(name, names))
        for name in listing.files
    )


def read_tree(top: Path, listings: Iterable[Listing], reading: Reading) -> Rows:
    for listing in listings:
        reading.depends_on.append(listing.path)
        listed: set[str] = set()
        for name in listing.files:
            if name.endswith(CHAPTER_SUFFIX):
                yield from _chapter_rows(listing, name, listed, reading)
        yield from _paired_rows(top, listing, listed, reading)


def read_chapter(path: Path, reading: Reading) -> Rows:
    reading.depends_on.append(path.parent)
    return _chapter_rows(Listing.of(path.parent), path.name, set(), reading)


def _chapter_rows(listing: Listing, name: str, listed: set[str], reading: Reading) -> Rows:
    """The ids that the chapter lists are added to `listed`."""
    path = listing.path / name
    reading.depends_on.append(path)
    for number, line in read_lines(path):
        id, text = [*line.split(maxsplit=1), ""][:2]
        listed.add(id)
        try:
            source = Source(listing.audio_path(values.string(id, "id"), ".flac"))
            speaker = id.partition("-")[0] if "-" in id else None
            yield Utterance(id, values.string(text.rstrip(), "text"), source, str(path), number, speaker)
        except BadRow as fault:
            yield fault.at(path, number, id)


def _paired_rows(top: Path, listing: Listing, listed: set[str], reading: Reading) -> Rows:
    names = set(listing.files)
    unused = {name for name in names if name.endswith(".txt") and not name.endswith(CHAPTER_SUFFIX)}
    paired = False
    for name in listing.files:
        if is_audio(name) and stem_of(name) not in listed:
            beside = _text_beside(name, names)
            paired = paired or beside is not None
            unused -= {beside, f"{stem_of(name)}.original.txt"}
            row = _paired_row(top, listing.path / name, beside, reading)
            yield _without_sample_range(row) if _is_timit(name, names) else row
    if paired and unused:
        # A note and not a problem, since one of these may just be a README.
        reading.note(
            f"{listing.path}: no audio file has the name of {shown(min(unused))}"
            + (f" or of {len(unused) - 1} more text files" if len(unused) > 1 else "")
            + ", so that text is not used."
        )


def _paired_row(top: Path, audio: Path, beside: str | None, reading: Reading) -> Utterance | Problem:
    id = audio.relative_to(top).as_posix()
    if values.has_bad_bytes(id):
        return BadRow("bad_encoding", f"The name {shown(id)} is not valid UTF-8. Rename it.").at(audio, 1)
    if beside is None:
        if not reading.need_text:
            return Utterance(id, "", Source(str(audio)), str(audio), 1)
        remedy = f"Write it in {audio.stem}.txt, or move the audio file away."
        return BadRow("missing_text", f"{shown(audio.name)} has no transcript. {remedy}").at(audio, 1, id)
    path = audio.with_name(beside)
    reading.depends_on.append(path)
    try:
        return Utterance(id, values.string(read_transcript(path), "text"), Source(str(audio)), str(path), 1)
    except BadRow as fault:
        return fault.at(path, 1, id)
    except (HarkenError, OSError) as error:
        return Problem(str(path), 1, id, "unreadable_text", str(error))


def _is_timit(audio: str, names: set[str]) -> bool:
    stem = audio.partition(".")[0]
    return f"{stem}.PHN" in names or f"{stem}.phn" in names


def _without_sample_range(row: Utterance | Problem) -> Utterance | Problem:
    """TIMIT starts each transcript with the numbers of its first and last samples."""
    return replace(row, text=_SAMPLE_RANGE.sub("", row.text)) if isinstance(row, Utterance) else row


def _text_beside(audio: str, names: set[str]) -> str | None:
    choices = (stem + suffix for stem in (stem_of(audio), audio) for suffix in _TEXT_SUFFIXES)
    return next((name for name in choices if name in names), None)
