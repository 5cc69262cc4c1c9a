"""Lhotse's cuts, and its recordings with supervisions. Each supervision becomes one utterance."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from harken.data.formats import values
from harken.data.formats.columns import roles_of
from harken.data.formats.jsonl import read_objects
from harken.data.formats.lhotse_models import Cut, Recording, Supervision, clip_of, parse
from harken.data.formats.paths import anchor
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.values import BadRow, shown
from harken.data.utterance import Problem, Utterance
from harken.errors import HarkenError

Kind = Literal["cuts", "recordings", "supervisions"]


def lhotse_kind(record: dict[str, Any]) -> Kind | None:
    if "audio" in roles_of(tuple(record)):
        return None
    if "supervisions" in record or str(record.get("type")).endswith("Cut"):
        return "cuts"
    if "sources" in record:
        return "recordings"
    return "supervisions" if "recording_id" in record else None


def twin_of(path: Path, kind: Kind) -> Path | None:
    """The other half of a pair of recordings and supervisions, which Lhotse names alike."""
    twin = path.with_name(path.name.replace(kind, "recordings" if kind == "supervisions" else "supervisions"))
    return twin if twin != path and twin.is_file() else None


def read_lhotse(path: Path, kind: Kind, reading: Reading) -> Rows:
    if kind == "cuts":
        return anchor(_cut_rows(path, reading), path, reading)
    if twin := twin_of(path, kind):
        reading.depends_on.append(twin)
        recordings, supervisions = (path, twin) if kind == "recordings" else (twin, path)
        return anchor(_supervision_rows(recordings, supervisions, reading), recordings, reading)
    if kind == "recordings" and not reading.need_text:
        reading.depends_on.append(path.parent)
        return anchor(_recording_rows(path, reading), path, reading)
    lacks = "transcripts" if kind == "recordings" else "audio"
    raise HarkenError(
        f"{path} holds Lhotse {kind}, which have no {lacks}. Give a file of cuts, or keep both halves in one "
        "folder under matching names, such as recordings_train.jsonl.gz and supervisions_train.jsonl.gz."
    )


def _cut_rows(path: Path, reading: Reading) -> Rows:
    for line, record in read_objects(path):
        try:
            cut = parse(Cut, record)
            recording = cut.required_recording()
        except BadRow as fault:
            yield fault.at(path, line, _id_of(record))
            continue
        # A cut without supervisions is a clip without text.
        whole = Supervision(id=cut.id, start=0, duration=cut.duration, channel=cut.channel)
        if len(cut.supervisions) > 1:
            reading.note(f"{path}: where a cut has several supervisions, each is an utterance.")
        for supervision in cut.supervisions or [whole]:
            yield _row(supervision, recording, cut.start, path, line, reading)


def _supervision_rows(recordings_path: Path, path: Path, reading: Reading) -> Rows:
    recordings: dict[str | None, Recording | BadRow] = {}
    for line, record in read_objects(recordings_path):
        id = _id_of(record)
        try:
            recording = parse(Recording, record)
            if recordings.setdefault(id, recording) != recording:
                raise BadRow("duplicate_id", f"An earlier recording has the id {shown(id)}. Remove one.")
        except BadRow as fault:
            recordings[id] = BadRow(fault.reason, f"In {recordings_path.name}, line {line}: {fault}")
            if id is None:
                yield fault.at(recordings_path, line)

    unused = set(recordings) - {None}
    for line, record in read_objects(path):
        try:
            supervision = parse(Supervision, record)
        except BadRow as fault:
            yield fault.at(path, line, _id_of(record))
            continue
        unused.discard(supervision.recording_id)
        found = recordings.get(supervision.recording_id) or BadRow(
            "missing_audio",
            f"{recordings_path.name} has no recording {shown(supervision.recording_id)}. Add it.",
        )
        if isinstance(found, BadRow):
            yield found.at(path, line, supervision.id)
        else:
            yield _row(supervision, found, 0.0, path, line, reading)
    if unused:
        reading.note(
            f"{recordings_path}: recordings that no supervision names are not used ({len(unused):,})."
        )


def _recording_rows(path: Path, reading: Reading) -> Rows:
    for line, record in read_objects(path):
        try:
            recording = parse(Recording, record)
        except BadRow as fault:
            yield fault.at(path, line, _id_of(record))
            continue
        whole = Supervision(id=recording.id, start=0, duration=recording.duration)
        yield _row(whole, recording, 0.0, path, line, reading)


def _row(
    supervision: Supervision, recording: Recording, cut_start: float, path: Path, line: int, reading: Reading
) -> Utterance | Problem:
    try:
        if supervision.text is None and reading.need_text:
            raise BadRow("missing_text", f"{shown(supervision.id)} has no supervision with a text. Add one.")
        text = "" if supervision.text is None else values.string(supervision.text, "text")
        source = clip_of(recording, supervision.channel, reading)
        start = round(cut_start + supervision.start, 9)  # Below the cut's own start if the cut was trimmed.
        if start < 0:
            raise BadRow(
                "bad_segment", f"The supervision starts at {start:g} s, before its recording. Mend it."
            )
    except BadRow as fault:
        return fault.at(path, line, supervision.id)
    is_whole = start == 0 and abs(supervision.duration - recording.duration) < 1e-6
    source = replace(source, offset=None if is_whole else start, duration=supervision.duration)
    return Utterance(supervision.id, text, source, str(path), line, supervision.speaker, supervision.language)


def _id_of(record: dict[str, Any] | BadRow) -> str | None:
    return str(record["id"]) if isinstance(record, dict) and "id" in record else None
