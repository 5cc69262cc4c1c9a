"""Where a clip is, and the error for one that cannot be read."""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Literal

from harken.errors import HarkenError

Storage = Literal["file", "features", "bytes", "parquet", "command"]


@dataclass(frozen=True, slots=True)
class Source:
    """The place of one clip.

    `path` may be a URL. `storage` says what it is:

    - `file`: an audio file.
    - `features`: a `.npy` of frames by dimensions.
    - `bytes`: an archive, with an audio file at the byte range `member` ("START:SIZE").
    - `parquet`: a table, with an audio file in the cell `member` ("ROW_GROUP:ROW:COLUMN").
    - `command`: the folder in which to run `member`, a shell command that writes an audio file.
    """

    path: str
    storage: Storage = "file"
    member: str = ""
    offset: float | None = None
    """Seconds into the recording. When it is set, the clip is a segment that `duration` ends."""
    duration: float | None = None
    """The stated seconds. Without an `offset` it is only checked, and never cuts the audio."""
    channel: int | None = None
    """Counted from 0. Without one, the channels are mixed down."""


class Oddity(Flag):
    """What a clip that can be read may have, and its owner should know of."""

    TRACKS = auto()
    DROPOUT = auto()
    CANCELLING = auto()


ODDITIES = {
    Oddity.TRACKS: (
        "several sound tracks, of which only the first is read",
        "If the speech is on the second, copy it out: ffmpeg -i FILE -map 0:a:1 speech.flac",
    ),
    Oddity.DROPOUT: ("sound that drops out", "The gap is read as silence, so that later times stay right."),
    Oddity.CANCELLING: (
        "channels that cancel, as when one is wired in reverse",
        "Their polarity is matched before they are mixed down.",
    ),
}
"""Each one's description, and what follows from it."""


class AudioError(HarkenError):
    """A clip that cannot be read. `reason` is a short, stable name for the cause."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)  # Both, so that it can be pickled out of a loader process.
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


def truncated(evidence: str) -> AudioError:
    return AudioError("truncated_audio", f"is cut short or damaged: {evidence}. Copy or download it again.")


def empty() -> AudioError:
    return AudioError("empty_audio", "holds no samples. Replace the file or remove the row.")
