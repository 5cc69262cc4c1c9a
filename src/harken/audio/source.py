"""Says where a clip is, without opening it."""

from dataclasses import dataclass
from typing import Literal

Storage = Literal["file", "features", "bytes", "parquet", "command"]


@dataclass(frozen=True, slots=True)
class Source:
    """The place of one clip.

    `storage` says what `path` is:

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
