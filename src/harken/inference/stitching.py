"""Joins CTC's output for overlapping windows into one stream, and cuts that between words."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from harken.text.writing import is_unspaced

_JOIN_FRAMES = 5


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


def split_between_words(stream: Iterable[Tensor], pieces: Sequence[str], length: int) -> Iterator[Tensor]:
    """Stretches of about `length` frames, each cut in the longest silence before a word."""
    starts_word = torch.tensor([piece.startswith(" ") or is_unspaced(piece[0]) for piece in pieces])
    held = None
    for frames in stream:
        held = frames if held is None else torch.cat([held, frames])
        while len(held) > 1.5 * length:
            cut = _longest_gap(held, starts_word, length // 2)
            if cut is None and len(held) < 4 * length:
                break
            cut = cut or length
            yield held[:cut]
            held = held[cut:]
    if held is not None:
        yield held


def _longest_gap(frames: Tensor, starts_word: Tensor, first: int) -> int | None:
    best = frames.argmax(-1)
    spoken = (best < len(starts_word)).nonzero()[:, 0]
    before, after = spoken[:-1], spoken[1:]
    usable = (
        starts_word[best[after]] & (after > first) & ((after - before > 1) | (best[after] != best[before]))
    )
    if not usable.any():
        return None
    chosen = int(((after - before) * usable).argmax())
    return max(int(before[chosen] + after[chosen] + 1) // 2, first)
