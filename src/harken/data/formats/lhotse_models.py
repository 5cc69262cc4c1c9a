"""The parts of Lhotse's manifests that Harken uses, and where a recording keeps a channel."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, ValidationError

from harken.audio.source import Source
from harken.data.formats.commands import command_source
from harken.data.formats.reading import Reading
from harken.data.formats.values import BadRow, shown

_SAVE_AUDIO = "Write the audio to files with Lhotse's CutSet.save_audios."


class _Manifest(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)


class AudioSource(_Manifest):
    type: str
    channels: list[int]
    source: str


class Transform(_Manifest):
    name: str


class Recording(_Manifest):
    id: str
    sources: list[AudioSource]
    duration: NonNegativeFloat
    transforms: list[Transform] | None = None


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


class Cut(_Manifest):
    id: str
    type: str = "Cut"
    start: NonNegativeFloat = 0.0
    duration: NonNegativeFloat = 0.0
    channel: int | list[int] | None = None
    supervisions: list[Supervision] = []
    recording: Recording | None = None

    def required_recording(self) -> Recording:
        if self.type in ("MixedCut", "PaddingCut"):
            raise BadRow(
                "unsupported_audio", f"A {self.type} is audio that Lhotse makes as it reads. {_SAVE_AUDIO}"
            )
        if self.recording is None:
            raise BadRow(
                "missing_audio",
                "The cut has no recording, and Lhotse's stored features are not read. Attach its recording.",
            )
        return self.recording


M = TypeVar("M", bound=_Manifest)


def parse(model: type[M], record: dict[str, Any] | BadRow) -> M:
    if isinstance(record, BadRow):
        raise record
    try:
        return model.model_validate(record)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(str(part) for part in fault["loc"])
        state = "is missing" if fault["type"] == "missing" else f"is {shown(fault['input'])}. {fault['msg']}"
        raise BadRow("bad_row", f"The {model.__name__.lower()}'s '{field}' {state}. Mend the row.") from None


def clip_of(recording: Recording, channel: int | list[int] | None, reading: Reading) -> Source:
    """Lhotse numbers channels across a recording's files, and a `Source` within one file."""
    if changes := [
        transform.name for transform in recording.transforms or [] if transform.name != "Resample"
    ]:
        raise BadRow(
            "unsupported_audio",
            f"Lhotse applies {shown(changes)} to this recording as it reads. {_SAVE_AUDIO}",
        )
    every = [number for source in recording.sources for number in source.channels]
    wanted = [channel] if isinstance(channel, int) else channel or every
    holder = next((source for source in recording.sources if wanted and wanted[0] in source.channels), None)
    if holder is None:
        raise BadRow(
            "bad_channel",
            f"The channel is {channel}, but the recording has {shown(every)}. Name one of those.",
        )

    whole_file = set(wanted) == set(holder.channels)
    if len(wanted) > 1 and not whole_file:
        reading.note("Where a supervision's channels are not exactly those of one file, the first is used.")
    index = None if whole_file or len(holder.channels) == 1 else holder.channels.index(wanted[0])
    if holder.type == "command":
        return Source("", "command", command_source(holder.source, reading.options).member, channel=index)
    if holder.type not in ("file", "url"):
        raise BadRow(
            "unsupported_audio", f"The recording's source is of type {shown(holder.type)}. {_SAVE_AUDIO}"
        )
    return Source(holder.source, channel=index)
