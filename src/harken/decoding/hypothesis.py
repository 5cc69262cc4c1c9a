"""What every search returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]
    """The tokenizer's ids, with no blank or other private symbol."""
    score: float
    """A log-probability, or a weighted sum of several."""
    flags: tuple[str, ...] = ()
    """`capped` if the search had to end it, and `looping` if it repeats itself."""


NBest = list[Hypothesis]
"""One utterance's hypotheses, best first. There is always at least one."""
