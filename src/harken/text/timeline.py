"""A transcript's place in time. It stands apart from `Batch` so that reading a corpus needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple


class Timeline(NamedTuple):
    """An utterance as a stretch of a longer recording."""

    phrases: Sequence[tuple[float, float, Sequence[int]]]
    """The targets, in parts. Each has its start and end, as shares of the clip, so at any speed."""
    before: Sequence[int]
    """The tokens of what was said just before the clip."""
