"""CTC prefix beam search a frame at a time, on the host, for when a `Bias` scores the text too."""

import heapq
import math

import numpy as np

from harken.decoding.bias import Bias, State
from harken.decoding.hypothesis import Hypothesis, NBest

_NEVER = -math.inf


class _Prefix:
    """A node in the tree of texts, so that extending one copies nothing and is worked out once."""

    __slots__ = ("children", "guess", "parent", "state", "token")

    def __init__(self, parent: "_Prefix | None", token: int, state: State, guess: float) -> None:
        self.parent, self.token, self.state, self.guess = parent, token, state, guess
        self.children: dict[int, _Prefix] = {}

    def child(self, token: int, bias: Bias) -> "_Prefix":
        if token not in self.children:
            state = bias.extend(self.state, token)
            self.children[token] = _Prefix(self, token, state, bias.guess(state))
        return self.children[token]

    def tokens(self) -> tuple[int, ...]:
        found, node = [], self
        while node.parent:
            found.append(node.token)
            node = node.parent
        return tuple(reversed(found))


def biased_search(log_probs: np.ndarray, bias: Bias, beam: int, nbest: int) -> NBest:
    """`log_probs` is (frames, classes), with the blank last."""
    # Each prefix has the log-probabilities of ending in a blank, and of ending in its last token.
    prefixes = {_Prefix(None, -1, bias.start(), 0.0): (0.0, _NEVER)}
    reach = 5 + math.log(beam)  # How far below a frame's best class a token is still tried.
    for frame in log_probs:
        scores = frame.tolist()
        likely = np.flatnonzero(frame[:-1] >= frame.max() - reach).tolist()
        tokens = heapq.nlargest(max(beam, 8), likely, scores.__getitem__)
        totals = {prefix: _add(*ends) for prefix, ends in prefixes.items()}
        floor = max(total + prefix.guess for prefix, total in totals.items()) + max(scores) - 2 * reach
        grown = {
            prefix: (totals[prefix] + scores[-1], in_token + scores[prefix.token])
            for prefix, (_, in_token) in prefixes.items()
        }
        for prefix, (in_blank, _) in prefixes.items():
            for token in tokens:
                score = scores[token] + (in_blank if token == prefix.token else totals[prefix])
                if score + prefix.guess > floor:
                    child = prefix.child(token, bias)
                    child_blank, child_token = grown.get(child, (_NEVER, _NEVER))
                    grown[child] = child_blank, _add(child_token, score)
        prefixes = dict(heapq.nlargest(beam, grown.items(), key=lambda item: _add(*item[1]) + item[0].guess))
    finals = {prefix: _add(*ends) + bias.final(prefix.state) for prefix, ends in prefixes.items()}
    return [
        Hypothesis(prefix.tokens(), finals[prefix])
        for prefix in heapq.nlargest(nbest, finals, finals.__getitem__)
    ]


def _add(first: float, second: float) -> float:
    """The sum of two probabilities, in logarithms."""
    high, low = (first, second) if first > second else (second, first)
    return high if low == _NEVER else high + math.log1p(math.exp(low - high))
