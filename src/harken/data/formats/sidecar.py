"""Folders of audio with the text beside it: a `.txt` for each file, or LibriSpeech's for each chapter.

A recording that has neither may have timed text.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from harken.audio.source import Source
from harken.data.formats import values
from harken.data.formats.fields import listed
from harken.data.formats.librispeech import is_chapter, read_chapter
from harken.data.formats.timed import TimedTexts, texts_in
from harken.data.listing import Listing, composed, is_audio, stem_of, suffix_of
from harken.data.reading import Reading, Rows
from harken.data.utterance import BadRow, Problem, Utterance, shown
from harken.errors import HarkenError
from harken.textfiles import has_bad_bytes, one_line, read_lines

# In order of preference. LibriTTS writes the first, and forced aligners the last.
_TEXT_SUFFIXES = (".normalized.txt", ".txt", ".lab")
_TIMIT_SAMPLE_RANGE = re.compile(r"\A\d+ \d+ ")


def has_transcripts(listing: Listing) -> bool:
    names = _by_spelling(listing)
    return any(is_chapter(name) or (is_audio(name) and _text_beside(name, names)) for name in listing.files)


def read_tree(top: Path, listings: Sequence[Listing], reading: Reading) -> Rows:
    timed: set[Path] = set()
    if reading.need_text and (files := texts_in(listings)):  # To be transcribed, a recording is taken whole.
        transcribed = {path for listing in listings for path in _transcribed(listing)}
        if transcribed:
            reading.note(
                "Recordings with a .txt or .lab are read whole, and any timed text of theirs is not. "
                f"To read that, give a pattern such as '{top}/*.srt'."
            )
        if len(transcribed) < sum(len(listing.audio_by_stem) for listing in listings):
            yield from (paired := TimedTexts(top, listings, reading)).read_all(files, transcribed)
            timed = paired.used
    for listing in listings:
        reading.depends_on.append(listing.path)
        names = _by_spelling(listing)
        done = {
            stem for stem, name in listing.audio_by_stem.items() if timed and listing.path / name in timed
        }
        for chapter in filter(is_chapter, listing.files):
            for row in read_chapter(listing.path / chapter, listing, reading):
                done.add(composed(row.id or ""))
                yield row
        audio = (name for name in listing.files if is_audio(name) and composed(stem_of(name)) not in done)
        texts = {name: _text_beside(name, names) for name in audio}
        for name, text in texts.items():
            best = listing.audio_by_stem[composed(stem_of(name))]
            if text and name != best and text == texts[best]:  # Such as a video, and its sound.
                reading.note(f"{listing.path}: of recordings that share a transcript, only one is read.")
            else:
                is_timit = f"{name.partition('.')[0]}.phn" in names
                yield _row(top, listing.path / name, text, is_timit, reading)

        used = {*texts.values(), *(f"{stem_of(name)}.original.txt" for name in texts)}
        unused = [it for it in {*listing.files} - used if suffix_of(it) == ".txt" and not is_chapter(it)]
        if unused and any(texts.values()):  # A note and not a problem, since one may just be a README.
            reading.note(f"{listing.path}: text with no audio is not used: {listed(sorted(unused))}.")


def _transcribed(listing: Listing) -> Iterator[Path]:
    names, has_chapter = _by_spelling(listing), any(map(is_chapter, listing.files))
    recordings = listing.audio_by_stem.values()
    return (listing.path / name for name in recordings if has_chapter or _text_beside(name, names))


def _by_spelling(listing: Listing) -> dict[str, str]:
    """The files, by their names composed and with the suffix in lower case."""
    return {composed(stem_of(name) + name[name.rfind(".") :].lower()): name for name in listing.files}


def _text_beside(audio: str, names: dict[str, str]) -> str | None:
    choices = (composed(stem + suffix) for stem in (stem_of(audio), audio) for suffix in _TEXT_SUFFIXES)
    return next((names[name] for name in choices if name in names), None)


def _row(top: Path, audio: Path, beside: str | None, is_timit: bool, reading: Reading) -> Utterance | Problem:
    id, path, text = audio.relative_to(top).as_posix(), audio.with_name(beside or audio.name), ""
    try:
        if has_bad_bytes(id):
            raise BadRow("bad_encoding", f"The name {shown(id)} is not valid UTF-8. Rename it.")
        if beside:
            reading.depends_on.append(path)
            text = values.string(one_line(line for _, line in read_lines(path, strict=False)), "text")
        elif reading.need_text:
            remedy = f"Write it in {audio.stem}.txt, add its subtitles, or move the audio file away."
            raise BadRow("missing_text", f"{shown(audio.name)} has no transcript. {remedy}")
    except BadRow as fault:
        return fault.at(path, 1, id)
    except (HarkenError, OSError) as error:
        return Problem(str(path), 1, id, "unreadable_text", str(error))
    text = _TIMIT_SAMPLE_RANGE.sub("", text) if is_timit else text
    return Utterance(id, text, Source(str(audio)), str(path), 1)
