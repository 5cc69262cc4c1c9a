"""What every search returns."""

from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    """The frames in which a token is heard."""

    start: int
    stop: int
    probability: float
    """In its best frame."""


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]
    """The tokenizer's ids, with no blank or other private symbol."""
    score: float
    """A log-probability, or a weighted sum of several."""
    flags: tuple[str, ...] = ()
    """`capped` if the search had to end it, and `looping` if it repeats itself."""
    spans: tuple[Span, ...] = ()
    """One for each token, when timestamps are asked for."""
    confidence: float | None = None
    """The geometric mean of the tokens' probabilities, from a search that goes token by token."""


NBest = list[Hypothesis]
"""One utterance's hypotheses, best first. There is always at least one."""
