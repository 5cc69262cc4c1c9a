"""A confusion network from CTC's posteriors: a row of slots, each with the texts that may be spoken in it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from harken.decoding.bias import Bias
from harken.decoding.ctc import biased_search
from harken.text.writing import collapse_spaces, is_unspaced

_SURE = 0.99
_BEAM = 16


class Slot(NamedTuple):
    """Usually a word. It holds several where a space is in doubt, and a text may be empty."""

    start: float
    stop: float
    """In frames."""
    choices: dict[str, float]
    """The probability of each text, best first."""

    @property
    def best(self) -> str:
        return next(iter(self.choices))

    def with_scores(self, scores: dict[str, float]) -> Self:
        """With these texts, from the logarithms of their weights."""
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        weights = [math.exp(scores[text] - scores[ranked[0]]) for text in ranked]
        total = sum(weights)
        return self._replace(choices={text: w / total for text, w in zip(ranked, weights, strict=True) if w})

    def tempered(self, temperature: float) -> Self:
        return self.with_scores({text: math.log(p) / temperature for text, p in self.choices.items()})


def confusion_network(log_probs: np.ndarray, pieces: Sequence[str], bias: Bias) -> list[Slot]:
    """`log_probs` is (frames, classes), with the blank last. A slot starts wherever a word surely does."""
    slots = []
    for start, stop in pairwise([0, *_word_starts(log_probs, pieces), len(log_probs)]):
        scores = defaultdict[str, float](lambda: -math.inf)
        for found in biased_search(log_probs[start:stop], bias, _BEAM, _BEAM):
            text = collapse_spaces("".join(pieces[token] for token in found.tokens))
            scores[text] = float(np.logaddexp(scores[text], found.score))
        slots.append(Slot(start, stop, {}).with_scores(scores))
    return slots


def _word_starts(log_probs: np.ndarray, pieces: Sequence[str]) -> list[int]:
    """A cut within the frames of one piece would give it to both slots, which only a space can bear."""
    spaces = [index for index, piece in enumerate(pieces) if piece == " "]
    openers = [index for index, piece in enumerate(pieces) if piece[:1] == " " or is_unspaced(piece[:1])]
    shares = np.exp(log_probs[:, [index for index in openers if index not in spaces]])
    is_space = np.exp(log_probs[:, spaces]).sum(1) > _SURE
    is_new_piece = (shares[1:] * (1 - shares[:-1])).sum(1) > _SURE
    return (np.flatnonzero(is_new_piece | (is_space[1:] & ~is_space[:-1])) + 1).tolist()
