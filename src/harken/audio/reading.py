"""Reads one clip, whole or block by block. It returns all of the clip or raises `AudioError`."""

import logging
import math
import shlex
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from tokenize import TokenError

import numpy as np

from harken.audio import remote_cache
from harken.audio.arrays import mix_down
from harken.audio.decoders import Decoder, open_decoder
from harken.audio.source import ODDITIES, AudioError, Oddity, Source, empty, truncated
from harken.audio.storage import open_bytes, regular_file_size
from harken.audio.urls import url_of

log = logging.getLogger(__name__)

MIN_RATE = 1_000
MAX_RATE = 768_000
MAX_SAMPLES = 2**30
"""In one clip: 4 GiB of float32, or 18 hours at 16 kHz. A recording read in segments may be longer."""
MAX_AMPLITUDE = 2.0**31
"""Unscaled 32-bit integers stay below it. Far above it, a power spectrum overflows float32."""
OVERSHOOT_SECONDS = 0.1
"""How far a segment may pass the end of its recording, since times are rounded and codecs pad."""
_FILTERS = threading.Lock()  # Two threads within `catch_warnings` may leave every warning ignored for good.


@dataclass(frozen=True, slots=True)
class ClipReader:
    """An open clip, of which only the header has been read."""

    rate: int
    """0 for features."""
    width: int
    """The channels that are mixed down (1 if one is chosen), or the dimensions of features."""
    stated_length: int | None
    """In samples or frames. It can be a few milliseconds off for MP3, M4A and WebM."""
    blocks: Iterator[np.ndarray]
    """Float32 mono samples, or frames by dimensions."""
    decoder: Decoder | None = None

    @property
    def oddities(self) -> Oddity:
        """Those of the blocks that have been read."""
        return self.decoder.oddities if self.decoder else Oddity(0)

    def warn_of_oddities(self, path: str) -> None:
        for what, advice in map(ODDITIES.__getitem__, self.oddities):
            log.warning(f"{path} has {what}. {advice.replace('FILE', shlex.quote(path))}")


def read_clip(source: Source) -> tuple[np.ndarray, int]:
    """Float32 mono samples and their rate; for features, frames by dimensions and the rate 0."""
    with open_clip(source) as clip:
        blocks = list(clip.blocks)
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks), clip.rate


def clip_seconds(source: Source) -> float | None:
    """From the header, if that says. None for features, which have frames and no rate."""
    with open_clip(source) as clip:
        length = sum(map(len, clip.blocks)) if clip.stated_length is None else clip.stated_length
    return round(length / clip.rate, 6) if clip.rate else None


@contextmanager
def open_clip(source: Source) -> Iterator[ClipReader]:
    """Open a clip for streaming, in memory that does not grow with its length."""
    try:
        with ExitStack() as resources:
            yield _open_features(source) if source.storage == "features" else _open_audio(source, resources)
    except AudioError as error:
        raise AudioError(error.reason, f"{describe(source)} {error}") from None
    except OSError as error:
        cause = f"cannot be read: {error.strerror or error}. Check its permissions and its disk."
        raise AudioError("inaccessible_audio", f"{describe(source)} {cause}") from None


def describe(source: Source) -> str:
    """The clip's place, as the subject of a sentence."""
    if source.storage == "command":
        return f"The command `{source.member}`"
    within = {"bytes": f" (bytes {source.member})", "parquet": f" (cell {source.member})"}
    return source.path + within.get(source.storage, "")


def _open_features(source: Source) -> ClipReader:
    """The `.npy` is mapped. Unlike loading, that cannot unpickle, or allocate what a wrong header states."""
    if url_of(path := source.path):
        with remote_cache.open_copy(path) as copy:
            path = copy.name
    regular_file_size(path)
    if source.offset or source.channel:
        raise _invalid("holds features, which have no offset or channel. Save the clip's own frames.")
    try:
        with _FILTERS, warnings.catch_warnings(action="ignore"):
            frames = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError, SyntaxError, TypeError, TokenError):
        raise _invalid("is not a complete .npy file of numbers. Write it with numpy.save.") from None
    if frames.ndim != 2 or frames.dtype.kind not in "fiu":
        found = f"{frames.dtype} of shape {frames.shape}"
        raise _invalid(f"holds {found}. Save real numbers, as frames by dimensions.")
    if not frames.size:
        raise empty()
    if (size := frames.size) > MAX_SAMPLES:
        raise AudioError("too_large", f"holds {size:,} values, and the limit is {MAX_SAMPLES:,}. Split it.")

    def blocks() -> Iterator[np.ndarray]:
        with np.errstate(over="ignore"):
            values = np.array(frames, dtype=np.float32, order="C")
        yield _checked(values)

    return ClipReader(0, frames.shape[1], len(frames), blocks())


def _invalid(message: str) -> AudioError:
    return AudioError("invalid_features", message)


def _open_audio(source: Source, resources: ExitStack) -> ClipReader:
    stream, size = open_bytes(source, resources)
    is_local_file = source.storage == "file" and not url_of(source.path)
    decoder = open_decoder(stream, size, source.path if is_local_file else None, resources)
    _check_format(decoder, source.channel)
    start, stop = _span(source, decoder.rate)
    length = None
    if decoder.length is not None:
        length = min(decoder.length, decoder.length if stop is None else stop) - start
        _check_extent(start, stop, decoder.length, decoder.rate)
        _check_size(length, decoder.rate)
    width = decoder.channels if source.channel is None else 1
    return ClipReader(
        decoder.rate, width, length, _mono_blocks(decoder, start, stop, source.channel), decoder
    )


def _mono_blocks(decoder: Decoder, start: int, stop: int | None, channel: int | None) -> Iterator[np.ndarray]:
    end = start
    for block in decoder.blocks(start, stop):
        end += len(block)
        _check_size(end - start, decoder.rate)
        if len(block):
            yield _checked(_mono(block, channel, decoder))
    if decoder.length is not None and end != stop and end < decoder.length - decoder.slack:
        stated, found = decoder.length / decoder.rate, end / decoder.rate
        raise truncated(f"its header promises {stated:.2f} s, and decoding ends by {found:.2f} s")
    _check_extent(start, stop, end, decoder.rate)


def _mono(block: np.ndarray, channel: int | None, decoder: Decoder) -> np.ndarray:
    if channel is not None or block.shape[1] == 1:
        return np.ascontiguousarray(block[:, channel or 0])
    samples, cancelled = mix_down(block)
    if cancelled and len(block) > decoder.rate // 4:  # In a scrap, any two channels may.
        decoder.oddities |= Oddity.CANCELLING
    return samples


def _span(source: Source, rate: int) -> tuple[int, int | None]:
    """The first sample, and the one after the last if the clip is a segment with an end."""
    if source.offset is None:
        return 0, None
    offset, duration = source.offset, source.duration
    if 0 <= offset * rate < math.inf and (duration is None or 0.5 < duration * rate < math.inf):
        start = round(offset * rate)
        return start, None if duration is None else start + round(duration * rate)
    raise AudioError(
        "invalid_segment",
        f"has no segment with offset {offset} and duration {duration}. "
        "Give an offset of 0 or more and a positive duration, in seconds.",
    )


def _check_format(decoder: Decoder, channel: int | None) -> None:
    if not MIN_RATE <= decoder.rate <= MAX_RATE:
        raise AudioError(
            "invalid_rate",
            f"has a rate of {decoder.rate:,} Hz, outside {MIN_RATE:,} to {MAX_RATE:,}. "
            "Correct its header or resample it.",
        )
    if channel is not None and not 0 <= channel < decoder.channels:
        raise AudioError(
            "missing_channel",
            f"has no channel {channel}: it has {decoder.channels}, counted from 0. Correct `channel`.",
        )


def _check_extent(start: int, stop: int | None, end: int, rate: int) -> None:
    if not end:
        raise empty()
    if start >= end or (stop is not None and stop - end > OVERSHOOT_SECONDS * rate):
        until = "" if stop is None else f" to {stop / rate:g} s"
        raise AudioError(
            "segment_out_of_range",
            f"ends by {end / rate:g} s, but the segment runs from {start / rate:g} s{until}. "
            "Correct its offset and duration, which are in seconds.",
        )


def _check_size(length: int, rate: int) -> None:
    if length > MAX_SAMPLES:
        raise AudioError(
            "too_large",
            f"is longer than the limit for one clip, {MAX_SAMPLES / rate / 3600:.1f} h at its rate. "
            "List it as segments, with `offset` and `duration`.",
        )


def _checked(values: np.ndarray) -> np.ndarray:
    peak = np.maximum(values.max(), -values.min())
    if not peak <= MAX_AMPLITUDE:
        found = f"the value {peak:.3g}" if np.isfinite(peak) else "NaN or infinite values"
        raise AudioError(
            "invalid_samples", f"holds {found}, which would ruin training. Make it again from its original."
        )
    return values
