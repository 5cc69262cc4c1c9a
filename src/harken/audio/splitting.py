"""Cuts a long recording as its blocks arrive: at pauses, into windows, and around silence."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_PAUSE_SECONDS = 0.2
_FRAME_SECONDS = 0.1
_LEAST_FRAMES = 20
_MARGIN_FRAMES = 4  # These stay with the speech on either side.
_CONTEXT_FRAMES = _LEAST_FRAMES + _MARGIN_FRAMES + 1
_FAINT = 0.01  # 40 dB below full scale.
_MOST_SWING = 4.0  # 6 dB.
_BANDS_FROM_HZ = 200, 700, 1500, 3000  # Speech stands out of noise in some band, and rumble lies below all.
_FLOOR = 1e-11


def split_at_pauses(blocks: Iterable[np.ndarray], rate: int, max_length: int) -> Iterator[np.ndarray]:
    """Pieces of at most `max_length` steps, cut where it is quietest. Together they are the whole."""
    held = None
    for block in blocks:
        held = block if held is None else np.concatenate([held, block])
        while len(held) > 1.25 * max_length:
            cut = _quietest(held, max_length // 3, max_length, rate)
            yield held[:cut]
            held = held[cut:]
    if held is not None and len(held) > max_length:  # Leave no scrap: a decoder invents text for those.
        cut = _quietest(held, max_length // 3, len(held) - max_length // 4, rate)
        yield held[:cut]
        held = held[cut:]
    if held is not None:
        yield held


def spans_of_sound(blocks: Iterable[np.ndarray], rate: int, max_length: int) -> Iterator[tuple[int, int]]:
    """The start and the length of pieces cut at pauses. Long silences lie between them."""
    start = 0
    for silent, marked in groupby(mark_silence(blocks, rate), key=itemgetter(0)):
        stretch = map(itemgetter(1), marked)
        for piece in stretch if silent else split_at_pauses(stretch, rate, max_length):
            if not silent:
                yield start, len(piece)
            start += len(piece)


def overlapping_windows(blocks: Iterable[np.ndarray], length: int, hop: int) -> Iterator[np.ndarray]:
    """Windows that start `hop` apart. The last takes the remainder, and so may be up to a half longer."""
    held = None
    for block in blocks:
        held = block if held is None else np.concatenate([held, block])
        while len(held) > 1.5 * length:
            yield held[:length]
            held = held[hop:]
    if held is not None:
        yield held


def _quietest(clip: np.ndarray, first: int, last: int, rate: int) -> int:
    first, last, width = max(1, first), max(1, min(last, len(clip) - 1)), round(_PAUSE_SECONDS * rate)
    if not 0 < width < last - first:
        return last
    energy = np.square(clip[first:last], dtype=np.float64).reshape(last - first, -1).sum(1).cumsum()
    return first + int(np.argmin(energy[width:] - energy[:-width])) + width // 2


def mark_silence(blocks: Iterable[np.ndarray], rate: int) -> Iterator[tuple[bool, np.ndarray]]:
    """The same samples in other blocks, each with whether it is silent. Features are never silent.

    Given a whole window of silence, room tone or a steady hum, a model invents words. The test is of
    steadiness and not of loudness, so a quiet speaker after a loud one is kept.
    """
    size, held, done = max(1, round(_FRAME_SECONDS * rate)), np.zeros(0, np.float32), 0
    for block in blocks:
        if block.ndim > 1:
            yield False, block
            continue
        held = np.concatenate([held, block])
        # A frame's verdict depends on its neighbours, so some wait, and some that are done stay in view.
        if (ready := len(held) // size - _CONTEXT_FRAMES) > done + _CONTEXT_FRAMES:
            yield from _runs(held, size, done, ready)
            held, done = held[(ready - _CONTEXT_FRAMES) * size :], _CONTEXT_FRAMES
    yield from _runs(held, size, done, -(-len(held) // size))


def lead_in(clip: np.ndarray, rate: int) -> int:
    """How many exact zeros come well before the first sound, if they last a second or more."""
    if clip.ndim > 1 or clip[:rate].any() or not clip.any():
        return 0
    return int((clip != 0).argmax()) - round(_FRAME_SECONDS * rate)


def trim_silence(clip: np.ndarray, rate: int) -> np.ndarray:
    return clip[heard_part(clip, rate)]


def heard_part(clip: np.ndarray, rate: int) -> slice:
    """Without the silence at either end. Nothing is left of a silent clip, or one too short for a word."""
    if clip.ndim > 1:
        return slice(0, len(clip))
    size = max(1, round(_FRAME_SECONDS * rate))
    if not (count := len(clip) // size):
        return slice(0, 0)
    # A short word may be steady, but is not faint as well.
    is_short_and_faint = count < _LEAST_FRAMES and np.abs(clip).max() < _FAINT
    window = count if is_short_and_faint else min(max(count, _LEAST_FRAMES // 2), _LEAST_FRAMES)
    heard = np.flatnonzero(~_silent_frames(clip, size, window))
    return (
        slice(int(heard[0]) * size, min(int(heard[-1] + 1) * size, len(clip))) if len(heard) else slice(0, 0)
    )


def _runs(samples: np.ndarray, size: int, first: int, last: int) -> Iterator[tuple[bool, np.ndarray]]:
    silent = _silent_frames(samples, size, _LEAST_FRAMES)
    edges = [first, *(first + 1 + np.flatnonzero(np.diff(silent[first:last]))).tolist(), last]
    for start, stop in pairwise(edges):
        if stop > start:
            yield bool(silent[start]), samples[start * size : stop * size]


def _silent_frames(samples: np.ndarray, size: int, window: int) -> np.ndarray:
    """For each whole frame, and then for the remainder. A silence lasts `window` frames or more."""
    count = len(samples) // size
    if count < window:
        return np.zeros(count + 1, bool)
    power = np.abs(np.fft.rfft(samples[: count * size].reshape(count, size) * np.hanning(size))) ** 2
    edges = [edge for hertz in _BANDS_FROM_HZ if (edge := round(hertz * _FRAME_SECONDS)) < size // 2]
    energy = np.add.reduceat(power, edges or [0], axis=1) / size**2 + _FLOOR
    windows = sliding_window_view(energy, window, axis=0)
    steady = np.convolve((windows.max(2) < _MOST_SWING * windows.min(2)).all(1), np.ones(window)) > 0
    # The frame in which one background gives way to another is no louder than both.
    is_step = (energy[1:-1] < _MOST_SWING * np.maximum(energy[:-2], energy[2:])).all(1)
    steady[1:-1] |= steady[:-2] & steady[2:] & is_step
    padded = np.pad(steady, (_MARGIN_FRAMES, _MARGIN_FRAMES + 1), mode="edge")
    return sliding_window_view(padded, 2 * _MARGIN_FRAMES + 1).min(1)
