"""What every search returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]
    """The tokenizer's ids, with no blank or other private symbol."""
    score: float
    """A log-probability."""
