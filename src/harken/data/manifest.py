"""Writes utterances as JSON Lines or CSV with NeMo's keys, naming only plain files, for any tool to read."""

import csv
import hashlib
import io
import json
import re
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harken.audio.reading import clip_seconds, describe
from harken.audio.source import AudioError, Source
from harken.audio.storage import open_bytes
from harken.data.utterance import Utterance, escaped
from harken.files import replacing

_COLUMNS = ("id", "audio_filepath", "text", "duration", "offset", "channel", "speaker", "language")
CSV_COLUMNS = (*_COLUMNS, "features_filepath")
TRANSCRIPT_COLUMNS = ("audio", "id", "text", "language", "flags", "error")
"""Those that `harken transcribe` writes."""
_FORMULA = re.compile(r"'*\s*[=+@-]")
# JSON allows these raw, but many tools would take them for the end of the line.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
_SUFFIXES = {
    rb"RIFF|RF64": ".wav",
    rb"fLaC": ".flac",
    rb"OggS": ".ogg",
    rb"NIST": ".sph",
    rb"FORM": ".aiff",
    rb"....ftyp": ".m4a",
    rb"\x1a\x45\xdf\xa3": ".webm",
    rb"ID3|\xff[\xe0-\xff]": ".mp3",
}


class ManifestLines:
    """Makes the lines of the manifest `path`, and writes embedded audio out to `audio_folder`."""

    def __init__(self, path: Path, *, measure: bool = False) -> None:
        """With `measure`, a row that states no duration gets its audio's."""
        self.audio_folder = path.absolute().with_suffix(".audio")
        self.extracted: dict[Source, str] = {}
        self._inside = f"{self.audio_folder.parent}/"
        self._measure = measure

    def line(self, utterance: Utterance, **extras: Any) -> str:
        """Raises `AudioError` if audio has to be read and cannot be."""
        given = {key: value for key, value in (self._record(utterance) | extras).items() if value is not None}
        line = escaped(json.dumps(given, ensure_ascii=False))
        return _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", line) + "\n"

    def _record(self, utterance: Utterance) -> dict[str, Any]:
        source = utterance.source
        if source.storage not in ("file", "features"):
            path = self._extract(Source(source.path, source.storage, source.member), utterance.id)
            source = Source(path, offset=source.offset, duration=source.duration, channel=source.channel)
        key = "features_filepath" if source.storage == "features" else "audio_filepath"
        unmeasured = self._measure and source.duration is None
        record = {
            "id": utterance.id,
            # What lies beside the manifest is named relatively, so that the folder can move as a whole.
            key: source.path.removeprefix(self._inside),
            "text": utterance.text,
            "duration": clip_seconds(source) if unmeasured else source.duration,
            "offset": source.offset,
            "channel": source.channel,
            "speaker": utterance.speaker,
            "language": utterance.language,
            "prompt": utterance.prompt,
        }
        return record | {name: value for name, value in utterance.fields.items() if name not in record}

    def _extract(self, recording: Source, id: str) -> str:
        """The bytes are copied as they are, once however many segments they hold."""
        if recording not in self.extracted:
            try:
                with ExitStack() as resources:
                    content = open_bytes(recording, resources)[0].read()
            except AudioError as error:
                raise AudioError(error.reason, f"{describe(recording)} {error}") from None
            # An id may hold anything, `..` included. The digest keeps earlier audio from being replaced.
            name = re.sub(r"[^A-Za-z0-9_-]+", "_", id)[-80:].strip("_-") or "clip"
            digest = hashlib.sha256(content).hexdigest()[:12]
            self.extracted[recording] = store_audio(content, self.audio_folder, f"{name}-{digest}")
        return self.extracted[recording]


def csv_line(cells: Iterable[object]) -> str:
    csv.writer(line := io.StringIO()).writerow(guarded(it) if isinstance(it, str) else it for it in cells)
    return line.getvalue()


def rewrite_as_csv(manifest: Path) -> None:
    """A table's header names every row's fields, so it can be written only after the last row."""
    with tempfile.TemporaryFile() as lines:
        names = dict.fromkeys(CSV_COLUMNS)
        with manifest.open("rb") as stream:
            for line in stream:
                names |= dict.fromkeys(json.loads(line))
                lines.write(line)
        lines.seek(0)
        # Without the byte order mark, Excel misreads UTF-8.
        with manifest.open("w", encoding="utf-8-sig", newline="") as table:
            table.write(csv_line(names))
            for record in map(json.loads, lines):
                table.write(csv_line(_cell(record.get(name)) for name in names))


def _cell(value: Any) -> Any:
    return escaped(json.dumps(value, ensure_ascii=False)) if isinstance(value, bool | list | dict) else value


def guarded(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running the text as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def is_guarded(header: tuple[str, ...]) -> bool:
    """Whether Harken wrote the table. A user may have added columns."""
    return any(header[: len(columns)] == columns for columns in (CSV_COLUMNS, TRANSCRIPT_COLUMNS))


def unguarded(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def store_audio(content: bytes, folder: Path, stem: str) -> str:
    """Write `content` with the suffix that suits it, unless it is there: `stem` holds its digest."""
    suffix = next((suffix for magic, suffix in _SUFFIXES.items() if re.match(magic, content, re.S)), ".bin")
    if not (path := folder / (stem + suffix)).exists():
        with replacing(path) as draft:
            draft.write_bytes(content)
    return str(path)
