"""Kaldi folders: `wav.scp` and `text`, with `segments`, `utt2spk`, `utt2lang` and `utt2dur` if present."""

import re
from dataclasses import replace
from pathlib import Path

from harken.audio.source import Source
from harken.data.formats import values
from harken.data.formats.commands import command_source
from harken.data.formats.lines import read_lines
from harken.data.formats.paths import anchor
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.records import span
from harken.data.formats.values import BadRow, shown
from harken.data.utterance import Problem, Utterance
from harken.errors import HarkenError

FILE_NAMES = ("wav.scp", "text", "segments", "utt2spk", "utt2lang", "utt2dur")
_ARCHIVE_OFFSET = re.compile(r"\.ark:\d+$")


def read_kaldi(folder: Path, reading: Reading) -> Rows:
    if reading.need_text and not (folder / "text").is_file():
        raise HarkenError(
            f"{folder} has a wav.scp but no file named text. Add it, with lines of 'ID TRANSCRIPT'."
        )
    reading.depends_on += [folder, *(folder / name for name in FILE_NAMES if (folder / name).is_file())]
    return anchor(_Folder(folder, reading).rows(), folder / "wav.scp", reading)


def _key_and_value(line: str) -> tuple[str, str]:
    key, value = [*line.split(maxsplit=1), ""][:2]
    return key, value.rstrip(" \t")


class _Table:
    """A file of `KEY VALUE` lines. One that is not there is empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.exists = path.is_file()
        self.entries: dict[str, tuple[int, str]] = {}
        self._conflicts: dict[str, int] = {}
        for number, line in read_lines(path) if self.exists else ():
            key, value = _key_and_value(line)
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
            _Table(folder / name) for name in FILE_NAMES if name != "text"
        )

    def rows(self) -> Rows:
        """The lines of `text`, then the clips that it leaves out."""
        clips = self._segments if self._segments.exists else self._recordings
        untranscribed = dict.fromkeys(clips.entries)
        file = str(self._text)
        for number, line in read_lines(self._text) if self._text.is_file() else ():
            id, text = _key_and_value(line)
            untranscribed.pop(id, None)
            yield self._row(id, text, file, number)
        for id in untranscribed:
            number = clips.entries[id][0]
            if self._reading.need_text:
                fault = BadRow("missing_text", f"The file text has no line for {shown(id)}. Add one.")
                yield fault.at(clips.path, number, id)
            else:
                yield self._row(id, "", str(clips.path), number)

    def _row(self, id: str, text: str, file: str, line: int) -> Utterance | Problem:
        try:
            source = self._segment(id) if self._segments.exists else self._whole_recording(id)
            speaker = values.label(self._speakers.get(id), "utt2spk")
            language = values.label(self._languages.get(id), "utt2lang")
            return Utterance(
                values.string(id, "id"), values.string(text, "text"), source, file, line, speaker, language
            )
        except BadRow as fault:
            return fault.at(file, line, id)

    def _whole_recording(self, id: str) -> Source:
        source = self._recording(id)
        duration = values.seconds(self._durations.get(id), "utt2dur")
        return source if duration is None else replace(source, duration=duration)

    def _segment(self, id: str) -> Source:
        fields = self._segments.require(id).split()
        try:
            if len(fields) not in (3, 4):
                raise BadRow(
                    "bad_segment", f"{shown(' '.join(fields))} must be RECORDING START END. Mend it."
                )
            start = values.seconds(fields[1], "start") or 0.0
            to_the_end = re.fullmatch(r"-1(\.0*)?", fields[2])
            duration = None if to_the_end else span(start, values.seconds(fields[2], "end") or 0.0)
            channel = values.channel(fields[3], "channel") if len(fields) == 4 else None
        except BadRow as fault:
            raise BadRow(
                fault.reason, f"In segments, line {self._segments.entries[id][0]}: {fault}"
            ) from None
        whole = self._recording(fields[0])
        return Source(whole.path, whole.storage, whole.member, start, duration, channel)

    def _recording(self, id: str) -> Source:
        entry = values.string(self._recordings.require(id), "wav.scp")
        if entry.endswith("|"):
            return command_source(entry, self._reading.options)
        if _ARCHIVE_OFFSET.search(entry):
            raise BadRow(
                "unsupported_audio",
                f"{shown(entry)} is inside a Kaldi archive, which is not read. List the audio files.",
            )
        return Source(entry[1:-1] if entry[0] == entry[-1] == '"' else entry)
