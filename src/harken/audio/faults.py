"""The error for a clip that cannot be read, and the limits past which one is refused."""

from harken.errors import HarkenError

MIN_RATE = 1_000
MAX_RATE = 768_000
MAX_SAMPLES = 2**30
"""In one clip: 4 GiB of float32, or 18 hours at 16 kHz. A recording read in segments may be longer."""
MAX_AMPLITUDE = 2.0**31
"""Unscaled 32-bit integers stay below it. Far above it, a power spectrum overflows float32."""
MAX_UNPACKED_BYTES = 8 * 2**30
"""For one Parquet row group, or the output of one command."""
MAX_COMMAND_SECONDS = 600.0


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
