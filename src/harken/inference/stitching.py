"""Joins CTC's output for overlapping windows into one stream, and cuts that between words."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from harken.text.writing import is_unspaced

_JOIN_FRAMES = 5
_PAUSE_SECONDS = 1.0


def stitch(windows: Iterable[Tensor], hop: int) -> Iterator[Tensor]:
    """Each frame once. `windows` are (frames, classes), and start `hop` frames apart.

    Two windows may place a token a frame apart, and a join there would lose or double it. So the join is
    where both hear blanks, away from their edges.
    """
    previous, done = None, 0
    for window in windows:
        if previous is not None:
            overlap = min(len(previous) - hop, len(window))
            first, last = overlap // 4, overlap - overlap // 4
            blanks = previous[hop + first : hop + last, -1] + window[first:last, -1]
            width = min(_JOIN_FRAMES, len(blanks))
            join = (
                first + int(functional.avg_pool1d(blanks[None], width, 1).argmax()) + width // 2
                if width
                else 0
            )
            yield previous[done : hop + join]
            done = join
        previous = window
    if previous is not None:
        yield previous[done:]


def split_between_words(
    stream: Iterable[Tensor], pieces: Sequence[str], frame_seconds: float, seconds: float
) -> Iterator[Tensor]:
    """Stretches of up to about `seconds`. A pause always ends one, as models write no space there."""
    starts_word = [piece.startswith(" ") or is_unspaced(piece[0]) for piece in pieces]
    length, pause = round(seconds / frame_seconds), max(2, round(_PAUSE_SECONDS / frame_seconds))
    held = None
    for frames in stream:
        held = frames if held is None else torch.cat([held, frames])
        while cut := _next_cut(held.argmax(-1).tolist(), starts_word, length, pause):
            yield held[:cut]
            held = held[cut:]
    if held is not None:
        yield held


def _next_cut(classes: list[int], starts_word: list[bool], length: int, pause: int) -> int | None:
    spoken = [frame for frame, best in enumerate(classes) if best < len(starts_word)]
    gaps = [
        (a, b) for a, b in pairwise(spoken) if (b > a + 1 or classes[a] != classes[b]) and a < 1.5 * length
    ]
    if long_gap := next(((a, b) for a, b in gaps if b - a > pause), None):
        return long_gap[0] + 1 + pause // 2
    if len(classes) <= 1.5 * length:
        return None
    if not spoken or spoken[0] > length // 2:
        return (spoken[0] if spoken else len(classes)) - min(pause, length // 4)
    if len(classes) - spoken[-1] > pause:
        return spoken[-1] + 1 + pause // 2
    late = [(a, b) for a, b in gaps if b > length // 2]
    choices = [(a, b) for a, b in late if starts_word[classes[b]]]
    if not choices and len(classes) < 4 * length:
        return None
    before, after = max(choices or late or [(length, length)], key=lambda gap: gap[1] - gap[0])
    return (before + after + 1) // 2
