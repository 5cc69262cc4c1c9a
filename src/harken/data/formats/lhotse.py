"""Lhotse's cuts, and its recordings with supervisions. Each supervision becomes one utterance."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, ValidationError

from harken.audio.source import Source
from harken.data.formats import values
from harken.data.formats.fields import places_audio, roles_of
from harken.data.formats.jsonl import first_object, read_objects
from harken.data.paths import resolve_paths
from harken.data.reading import File, Reading, Rows
from harken.data.utterance import BadRow, Problem, Utterance, shown
from harken.errors import HarkenError


class _Manifest(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def read(cls, path: Path) -> Iterator[tuple[int, Self | Problem]]:
        for line, record in read_objects(path):
            if isinstance(record, BadRow):
                yield line, record.at(path, line)
                continue
            try:
                yield line, cls.model_validate(record)
            except ValidationError as error:
                fault, id = error.errors()[0], str(record.get("id") or "") or None
                field = f"The {cls.__name__.lower()}'s '{'.'.join(map(str, fault['loc']))}'"
                what = "missing" if fault["type"] == "missing" else f"{shown(fault['input'])}. {fault['msg']}"
                yield line, BadRow("bad_row", f"{field} is {what}. Mend the row.").at(path, line, id)


class AudioSource(_Manifest):
    type: str
    channels: list[int]
    source: str


class Recording(_Manifest):
    id: str
    sources: list[AudioSource]
    duration: NonNegativeFloat
    transforms: list[dict[str, Any]] | None = None


class Supervision(_Manifest):
    id: str
    start: float
    duration: NonNegativeFloat
    recording_id: str = ""
    channel: int | list[int] | None = None
    text: Any = None
    """Checked like every other format's text, which is never coerced from a number."""
    speaker: str | None = None
    language: str | None = None
    gender: Any = None
    custom: dict[str, Any] | None = None

    @property
    def labels(self) -> dict[str, Any]:
        return {
            "gender": self.gender,
            **(self.custom or {}),
            "speaker": self.speaker,
            "language": self.language,
        }


class Cut(_Manifest):
    id: str
    type: str = "Cut"
    start: NonNegativeFloat = 0.0
    duration: NonNegativeFloat = 0.0
    channel: int | list[int] | None = None
    supervisions: list[Supervision] = []
    recording: Recording | None = None
    custom: dict[str, Any] | None = None


def read(file: File, reading: Reading) -> Rows | None:
    path, first = file.path, first_object(file.path)
    if "audio" in roles_of(tuple(first)):
        return None
    if "supervisions" in first or str(first.get("type")).endswith("Cut"):
        return resolve_paths(_cut_rows(path, reading), path, reading)
    if "sources" not in first and "recording_id" not in first:
        return None
    kind, other = ("recordings", "supervisions") if "sources" in first else ("supervisions", "recordings")
    if twin := _renamed(path, kind, other):
        reading.depends_on.append(twin)
        recordings, supervisions = (path, twin) if kind == "recordings" else (twin, path)
        return resolve_paths(_supervision_rows(recordings, supervisions, reading), recordings, reading)
    if kind == "recordings" and not reading.need_text:
        reading.depends_on.append(path.parent)
        return resolve_paths(_recording_rows(path, reading), path, reading)
    raise HarkenError(
        f"{path} holds Lhotse {kind}, which have no {'transcripts' if kind == 'recordings' else 'audio'}. "
        "Give a file of cuts, or keep both halves in one folder under matching names, such as "
        "recordings_train.jsonl.gz and supervisions_train.jsonl.gz."
    )


def has_better_view(path: Path) -> bool:
    """Lhotse keeps several files for one set, of which one is enough."""
    return bool(_renamed(path, "recordings", "supervisions") or _renamed(path, "supervisions", "cuts"))


def _renamed(path: Path, kind: str, other: str) -> Path | None:
    twin = path.with_name(path.name.replace(kind, other))
    return twin if twin != path and twin.is_file() else None


def _cut_rows(path: Path, reading: Reading) -> Rows:
    for line, cut in Cut.read(path):
        if isinstance(cut, Problem):
            yield cut
        elif cut.type in ("MixedCut", "PaddingCut"):
            yield _unsupported(f"A {cut.type} is audio that Lhotse makes as it reads").at(path, line, cut.id)
        elif cut.recording is None:
            fault = "The cut has no recording, and Lhotse's stored features are not read. Attach one."
            yield BadRow("missing_audio", fault).at(path, line, cut.id)
        else:
            if len(cut.supervisions) > 1:
                reading.note(f"{path}: where a cut has several supervisions, each is an utterance.")
            whole = Supervision(id=cut.id, start=0, duration=cut.duration, channel=cut.channel)
            for supervision in cut.supervisions or [whole]:
                supervision.custom = (cut.custom or {}) | (supervision.custom or {})
                yield _row(supervision, cut.recording, cut.start, path, line, reading)


def _supervision_rows(recordings_path: Path, path: Path, reading: Reading) -> Rows:
    recordings: dict[str, Recording | BadRow] = {}
    for line, recording in Recording.read(recordings_path):
        place = f"In {recordings_path.name}, line {line}"
        if isinstance(recording, Recording):
            if recordings.setdefault(recording.id, recording) != recording:
                fault = f"{place}: An earlier recording has the id {shown(recording.id)}. Remove one."
                recordings[recording.id] = BadRow("duplicate_id", fault)
        elif recording.id:
            recordings[recording.id] = BadRow(recording.reason, f"{place}: {recording.message}")
        else:
            yield recording

    unused = set(recordings)
    for line, supervision in Supervision.read(path):
        if isinstance(supervision, Problem):
            yield supervision
            continue
        unused.discard(id := supervision.recording_id)
        absent = BadRow("missing_audio", f"{recordings_path.name} has no recording {shown(id)}. Add it.")
        if isinstance(found := recordings.get(id, absent), BadRow):
            yield reading.described(found.at(path, line, supervision.id), supervision.labels)
        else:
            yield _row(supervision, found, 0.0, path, line, reading)
    if unused:
        reading.note(f"{recordings_path}: recordings with no supervision are not used ({len(unused):,}).")


def _recording_rows(path: Path, reading: Reading) -> Rows:
    for line, recording in Recording.read(path):
        if isinstance(recording, Problem):
            yield recording
        else:
            whole = Supervision(id=recording.id, start=0, duration=recording.duration)
            yield _row(whole, recording, 0.0, path, line, reading)


def _row(
    supervision: Supervision, recording: Recording, cut_start: float, path: Path, line: int, reading: Reading
) -> Utterance | Problem:
    start = round(cut_start + supervision.start, 9)  # Below the cut's own start if the cut was trimmed.
    # An object there describes stored features, or other audio.
    custom = {k: v for k, v in (supervision.custom or {}).items() if not (type(v) is dict or places_audio(k))}
    try:
        if supervision.text is None and reading.need_text:
            raise BadRow("missing_text", f"{shown(supervision.id)} has no supervision with a text. Add one.")
        text = "" if supervision.text is None else values.string(supervision.text, "text")
        source = _source(recording, supervision.channel, reading)
        prompt = values.prompt(custom.pop("prompt", None), "prompt")
        if start < 0:
            raise BadRow("bad_segment", f"The supervision starts {-start:g} s before its audio. Mend it.")
    except BadRow as fault:
        return reading.described(fault.at(path, line, supervision.id), supervision.labels)
    is_whole = start == 0 and abs(supervision.duration - recording.duration) < 1e-6
    source = replace(source, offset=None if is_whole else start, duration=supervision.duration)
    speaker, language = supervision.speaker, supervision.language
    fields = values.other_fields({"gender": supervision.gender} | custom)
    return Utterance(supervision.id, text, source, str(path), line, speaker, language, prompt, fields)


def _source(recording: Recording, channel: int | list[int] | None, reading: Reading) -> Source:
    """Lhotse numbers channels across a recording's files, and a `Source` within one file."""
    if changes := [step.get("name") for step in recording.transforms or [] if step.get("name") != "Resample"]:
        raise _unsupported(f"Lhotse applies {shown(changes)} to this recording as it reads")
    every = [number for source in recording.sources for number in source.channels]
    wanted = [channel] if isinstance(channel, int) else channel or every
    holder = next((source for source in recording.sources if wanted and wanted[0] in source.channels), None)
    if holder is None:
        raise BadRow("bad_channel", f"The recording has channels {shown(every)}, not {channel}. Name one.")

    whole_file = set(wanted) == set(holder.channels)
    if len(wanted) > 1 and not whole_file:
        reading.note("Where a supervision's channels are not exactly those of one file, the first is used.")
    index = None if whole_file or len(holder.channels) == 1 else holder.channels.index(wanted[0])
    if holder.type == "command":
        return replace(values.command(holder.source, reading.options), channel=index)
    if holder.type not in ("file", "url"):
        raise _unsupported(f"The recording's source is of type {shown(holder.type)}")
    return Source(holder.source, channel=index)


def _unsupported(cause: str) -> BadRow:
    return BadRow("unsupported_audio", f"{cause}. Write the audio to files with Lhotse's CutSet.save_audios.")
