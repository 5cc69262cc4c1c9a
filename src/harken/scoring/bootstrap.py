"""How much an error rate would vary over other test sets like this one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# One speaker's errors go together, so speakers are the honest unit; but a few give too coarse an interval.
MIN_SPEAKERS = 10
_SEED = 0
_DRAWS_AT_ONCE = 100

Unit = Literal["speaker", "utterance"]


@dataclass(frozen=True)
class Blocks:
    """The parts of a test set that are drawn whole."""

    unit: Unit
    counts: NDArray[np.int64]  # (blocks, 2): errors, reference length

    @classmethod
    def of(cls, counts: NDArray[np.int64], speakers: Sequence[str | None]) -> "Blocks":
        """Group the utterances' `counts` by speaker, if each has one and there are enough."""
        rows = {speaker: row for row, speaker in enumerate(dict.fromkeys(speakers))}
        if None in rows or len(rows) < MIN_SPEAKERS:
            return cls("utterance", counts)
        totals = np.zeros((len(rows), 2), np.int64)
        np.add.at(totals, [rows[speaker] for speaker in speakers], counts)
        return cls("speaker", totals)

    def resample(self, num_draws: int) -> NDArray[np.float64]:
        """The error rates, in percent, of test sets drawn with replacement."""
        # Blocks with equal counts are interchangeable, so it is enough to draw how many of each sort are
        # taken. The cost then hardly grows with the test set, and the order of its rows has no effect.
        sorts, frequencies = np.unique(self.counts, axis=0, return_counts=True)
        shares = frequencies / len(self.counts)
        generator = np.random.default_rng(_SEED)
        errors, lengths = np.concatenate(
            [
                generator.multinomial(len(self.counts), shares, min(_DRAWS_AT_ONCE, num_draws - done)) @ sorts
                for done in range(0, num_draws, _DRAWS_AT_ONCE)
            ]
        ).T
        return 100 * errors / np.maximum(lengths, 1)


def central_95(rates: NDArray[np.float64]) -> tuple[float, float]:
    low, high = np.percentile(rates, [2.5, 97.5])
    return float(low), float(high)
