"""Cuts a long recording into pieces, as its blocks arrive."""

from collections.abc import Iterable, Iterator

import numpy as np

_PAUSE_SECONDS = 0.2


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
