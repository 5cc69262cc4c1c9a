"""Kaldi folders: `wav.scp` and `text`, with `segments`, `utt2spk`, `utt2lang` and `utt2dur` if present.

Any other `utt2NAME`, `spk2NAME` or `reco2NAME`, such as `spk2gender`, gives a field NAME.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harken.audio.source import Source
from harken.data.formats import values
from harken.data.formats.fields import places_audio
from harken.data.listing import Listing
from harken.data.paths import resolve_paths
from harken.data.reading import File, Reading, Rows
from harken.data.utterance import BadRow, Problem, Utterance, shown
from harken.errors import HarkenError
from harken.textfiles import read_lines

_FILE_NAMES = ("wav.scp", "text", "segments", "utt2spk", "utt2lang", "utt2dur")
_FIELD_FILE = re.compile(r"(utt|spk|reco)2(?!(?:utt|spk|lang|dur|num_frames|file_and_channel)$)(\w+)")
_ARCHIVE_OFFSET = re.compile(r"\.ark:\d+$")


def read(file: File, reading: Reading) -> Rows | None:
    """Any file of the folder stands for all of it."""
    if file.path.name not in (*_FILE_NAMES, "feats.scp"):
        return None
    if not file.path.with_name("wav.scp").is_file():
        raise HarkenError(f"{file.path} is part of a Kaldi folder, whose audio needs a wav.scp beside it.")
    return read_kaldi(file.path.parent, reading)


def read_kaldi(folder: Path, reading: Reading) -> Rows:
    if reading.need_text and not (folder / "text").is_file():
        raise HarkenError(f"{folder} has no file named text. Add it, with lines of 'ID TRANSCRIPT'.")
    reading.depends_on += [folder, *(folder / name for name in _FILE_NAMES if (folder / name).is_file())]
    reading.depends_on += [folder / match[0] for match in _field_files(folder)]
    return resolve_paths(_Folder(folder, reading).rows(), folder / "wav.scp", reading)


def _field_files(folder: Path) -> list[re.Match[str]]:
    """An utterance's own value comes last, and so wins."""
    matches = filter(None, map(_FIELD_FILE.fullmatch, Listing.of(folder).files))
    return [match for match in matches if not places_audio(match[2])]


def read_pairs(path: Path) -> Iterator[tuple[int, str, str]]:
    """The number, key and value of each `KEY VALUE` line. A file that is not there has none."""
    for number, line in read_lines(path, strict=False) if path.is_file() else ():
        key, value = [*line.split(maxsplit=1), ""][:2]
        yield number, key, value.rstrip(" \t")


class _Table:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.exists = path.is_file()
        self.entries: dict[str, tuple[int, str]] = {}
        self._conflicts: dict[str, int] = {}
        for number, key, value in read_pairs(path):
            if self.entries.setdefault(key, (number, value))[1] != value:
                self._conflicts.setdefault(key, number)

    def get(self, key: str) -> str | None:
        if key in self._conflicts:
            raise BadRow(
                "duplicate_id",
                f"{self.path.name} gives {shown(key)} different values, on lines {self.entries[key][0]} and "
                f"{self._conflicts[key]}. Remove one.",
            )
        return self.entries[key][1] if key in self.entries else None

    def require(self, key: str) -> str:
        if not (value := self.get(key)):
            raise BadRow("missing_audio", f"{self.path.name} has no entry for {shown(key)}. Add one.")
        return value


class _Folder:
    def __init__(self, folder: Path, reading: Reading) -> None:
        self._text = folder / "text"
        self._reading = reading
        self._recordings, self._segments, self._speakers, self._languages, self._durations = (
            _Table(folder / name) for name in _FILE_NAMES if name != "text"
        )
        self._fields = [(match[1], match[2], _Table(folder / match[0])) for match in _field_files(folder)]

    def rows(self) -> Rows:
        """The lines of `text`, then the clips that it leaves out."""
        clips = self._segments if self._segments.exists else self._recordings
        untranscribed = dict.fromkeys(clips.entries)
        for number, id, text in read_pairs(self._text):
            untranscribed.pop(id, None)
            yield self._row(id, text, str(self._text), number)
        for id in untranscribed:
            number = clips.entries[id][0]
            if self._reading.need_text:
                fault = BadRow("missing_text", f"The file text has no line for {shown(id)}. Add one.")
                yield self._reading.described(fault.at(clips.path, number, id), self._labels(id))
            else:
                yield self._row(id, "", str(clips.path), number)

    def _row(self, id: str, text: str, file: str, line: int) -> Utterance | Problem:
        try:
            source = self._segment(id) if self._segments.exists else self._whole_recording(id)
            speaker = values.label(self._speakers.get(id), "utt2spk")
            language = values.label(self._languages.get(id), "utt2lang")
            text = values.string(text, "text")
            given = self._given(id, speaker)
            prompt, fields = values.prompt(given.pop("prompt", None), "prompt"), values.other_fields(given)
            id = values.string(id, "id")
            return Utterance(id, text, source, file, line, speaker, language, prompt, fields)
        except BadRow as fault:
            return self._reading.described(fault.at(file, line, id), self._labels(id))

    def _given(self, id: str, speaker: str | None) -> dict[str, str]:
        keys = {"utt": id, "spk": speaker or id, "reco": (self._segments.get(id) or id).split()[0]}
        return {name: it for kind, name, table in self._fields if (it := table.get(keys[kind]))}

    def _labels(self, id: str) -> dict[str, str | None] | None:
        """Those of an unusable row, unless its fault lies in them."""
        try:
            speaker = self._speakers.get(id)
            return {**self._given(id, speaker), "speaker": speaker, "language": self._languages.get(id)}
        except BadRow:
            return None

    def _whole_recording(self, id: str) -> Source:
        return replace(self._recording(id), duration=values.seconds(self._durations.get(id), "utt2dur"))

    def _segment(self, id: str) -> Source:
        fields = self._segments.require(id).split()
        try:
            if len(fields) not in (3, 4):
                raise BadRow("bad_segment", f"{shown(fields)} must be RECORDING START END. Mend it.")
            start = values.seconds(fields[1], "start") or 0.0
            to_the_end = re.fullmatch(r"-1(\.0*)?", fields[2])
            duration = None if to_the_end else values.span(start, values.seconds(fields[2], "end") or 0.0)
            channel = values.channel(fields[3], "channel") if len(fields) == 4 else None
        except BadRow as fault:
            line = self._segments.entries[id][0]
            raise BadRow(fault.reason, f"In segments, line {line}: {fault}") from None
        return replace(self._recording(fields[0]), offset=start, duration=duration, channel=channel)

    def _recording(self, id: str) -> Source:
        entry = values.string(self._recordings.require(id), "wav.scp")
        if entry.endswith("|"):
            return values.command(entry, self._reading.options)
        if _ARCHIVE_OFFSET.search(entry):
            fault = f"{shown(entry)} is inside a Kaldi archive, which is not read. List the audio files."
            raise BadRow("unsupported_audio", fault)
        return Source(entry[1:-1] if entry[0] == entry[-1] == '"' else entry)
