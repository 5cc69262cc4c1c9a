"""Cuts a clip that is too long for a model where it is quietest."""

import numpy as np

_PAUSE_SECONDS = 0.2


def split_at_pauses(clip: np.ndarray, rate: int, max_length: int) -> list[np.ndarray]:
    """Pieces of at most `max_length` steps that together are the whole clip."""
    pieces = []
    while len(clip) > max_length:
        # Neither piece should be a scrap: a decoder invents text for those.
        first, last = max(1, max_length // 2), min(max_length, len(clip) - max_length // 4)
        cut = first + _quietest(clip[first:last], round(_PAUSE_SECONDS * rate))
        pieces.append(clip[:cut])
        clip = clip[cut:]
    return [*pieces, clip]


def _quietest(stretch: np.ndarray, width: int) -> int:
    if not 0 < width < len(stretch):
        return len(stretch)
    energy = np.square(stretch, dtype=np.float64).reshape(len(stretch), -1).sum(1).cumsum()
    return int(np.argmin(energy[width:] - energy[:-width])) + width // 2
