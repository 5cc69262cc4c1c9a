"""Turns a row with named fields, from JSON or from a table, into an utterance."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harken.audio.source import Source, Storage
from harken.data.formats import values
from harken.data.formats.columns import in_milliseconds, listed, repeated_name, roles_of, unread_start
from harken.data.formats.reading import Reading
from harken.data.formats.values import BadRow
from harken.data.utterance import Problem, Utterance

Record = Mapping[str, Any]


class RecordReader:
    """Reads the records of one file. Paths stay as written, for `anchor` to make absolute."""

    def __init__(self, path: Path, reading: Reading, *, decimal_comma: bool = False) -> None:
        self._file = str(path)
        self._reading = reading
        self._decimal_comma = decimal_comma
        self._first_split: str | None = None

    def __call__(self, record: Record, line: int, embedded: Source | None = None) -> Utterance | Problem:
        """`embedded` is where the audio lies when the record names no file for it."""
        names = tuple(record)
        roles = roles_of(names)
        fields = {role: record[name] for role, name in roles.items()}
        id = None
        try:
            id = values.label(fields.get("id"), roles.get("id", ""))
            if name := repeated_name(names):
                raise BadRow("repeated_field", f"The row has '{name}' twice. Remove or rename one.")
            source = self._source(record, roles, fields, embedded)
            id = id or default_id(source)
            speaker = values.label(fields.get("speaker"), roles.get("speaker", ""))
            language = values.label(fields.get("language"), roles.get("language", ""))
            text = self._text(record, roles.get("text"))
        except BadRow as fault:
            return fault.at(self._file, line, id)
        self.notice_unread_start(names)
        if fields.get("split"):
            self._notice_split(str(fields["split"]))
        return Utterance(id, text, source, self._file, line, speaker, language)

    def _text(self, record: Record, name: str | None) -> str:
        if not self._reading.need_text and (name is None or not isinstance(record[name], str)):
            return ""
        if name is None:
            raise BadRow("missing_text", f"The row has no 'text'; its fields are {listed(record)}. Add it.")
        return values.string(record[name], name)

    def _source(
        self, record: Record, roles: dict[str, str], fields: Record, embedded: Source | None
    ) -> Source:
        offset = self._seconds("offset", roles, fields)
        duration = self._seconds("duration", roles, fields)
        if (end := self._seconds("end", roles, fields)) is not None:
            offset = offset or 0.0
            duration = span(offset, end, duration)
        channel = values.channel(fields["channel"], roles["channel"]) if "channel" in roles else None
        if embedded:
            return Source(embedded.path, embedded.storage, embedded.member, offset, duration, channel)
        path, storage = _written_path(record, roles)
        return Source(path, storage, "", offset, duration, channel)

    def _seconds(self, role: str, roles: dict[str, str], fields: Record) -> float | None:
        if role not in roles:
            return None
        time = values.seconds(fields[role], roles[role], decimal_comma=self._decimal_comma)
        return time / 1000 if time and in_milliseconds(roles[role]) else time

    def notice_unread_start(self, names: tuple[str, ...]) -> None:
        if name := unread_start(names):
            self._reading.note(
                f"{self._file}: {values.shown(name)} is not read, so each clip starts where its file does. "
                "If it gives a segment's start, write that in seconds and name it 'offset'."
            )

    def _notice_split(self, split: str) -> None:
        self._first_split = self._first_split or split
        if split != self._first_split:
            self._reading.note(
                f"{self._file} has rows of several splits, and all are read: its 'split' field selects "
                "nothing. To keep them apart, give each split a file."
            )


def _written_path(record: Record, roles: dict[str, str]) -> tuple[str, Storage]:
    choices: tuple[tuple[str, Storage], ...] = (("features", "features"), ("audio", "file"))
    for role, storage in choices:
        value = record[roles[role]] if role in roles else None
        if isinstance(value, dict) and "path" in value:  # How Hugging Face writes an audio column.
            value = value["path"]
        if value is not None and (path := values.string(value, roles[role]).strip()):
            return path, storage
    name = roles.get("audio") or roles.get("features")
    fault = (
        f"'{name}' is empty" if name else f"The row has no 'audio_filepath'; its fields are {listed(record)}"
    )
    raise BadRow("missing_audio", f"{fault}. Give the path of the audio file.")


def span(start: float, end: float, stated: float | None = None) -> float:
    """The duration of a segment that is given by its two ends."""
    if end <= start:
        raise BadRow(
            "bad_segment", f"The segment ends at {end:g} s but starts at {start:g} s. Mend the times."
        )
    if stated is not None and abs(end - start - stated) > 0.1:
        raise BadRow(
            "bad_segment",
            f"The segment runs from {start:g} to {end:g}, but its duration is {stated:g}. "
            "Give all three in seconds, or leave one out.",
        )
    return round(end - start, 9)


def default_id(source: Source) -> str:
    """The whole path as written, since names recur across folders, with what tells a file's clips apart."""
    if source.storage in ("file", "features"):
        name = source.path.replace("\\", "/").removeprefix("./")
    else:
        name = f"{Path(source.path).name}:{source.member.rpartition(':')[0]}"
    if source.offset is not None:
        name += f"@{source.offset:.3f}" + ("" if source.duration is None else f"+{source.duration:.3f}")
    return name if source.channel is None else f"{name}#{source.channel}"
