"""Beam search, a token at a time, for a batch of utterances at once. A beam of 1 is greedy search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from harken.decoding.search import Hypothesis, NBest

# A loop is too long a stretch for a spelled word or a telephone number.
_LEAST_LOOP_TOKENS, _LEAST_LOOP_TURNS = 16, 4


@dataclass(frozen=True)
class Choice:
    """The prefixes that go on: `tokens[u, b]` extends prefix `parents[u, b]` of utterance `utterances[u]`."""

    utterances: Tensor | None
    """The positions of those that are unfinished, on the host. None if they all are."""
    parents: Tensor
    tokens: Tensor

    def keep(self, values: Tensor) -> Tensor:
        """Drop the finished utterances from (utterances, ...)."""
        return values if self.utterances is None else values[self.utterances.to(values.device)]

    def rows(self, num_rows: int, width: int) -> Tensor:
        """Where each parent lies among `num_rows` prefixes, laid out `width` to an utterance."""
        starts = self.keep(torch.arange(0, num_rows, width, device=self.parents.device))
        return (starts[:, None] + self.parents).flatten()

    def follow(self, values: Tensor) -> Tensor:
        """(utterances, prefixes, ...) of the parents, for their children."""
        rows = self.rows(values.shape[0] * values.shape[1], values.shape[1])
        return values.flatten(0, 1).index_select(0, rows).unflatten(0, self.parents.shape)


class Scorer(Protocol):
    """Holds the state of some prefixes. It starts with one, empty, for each utterance."""

    def log_probs(self) -> Tensor:
        """(utterances, prefixes, classes) for the next token."""

    def advance(self, choice: Choice) -> None: ...


class Mixture:
    """A weighted sum of scorers."""

    def __init__(self, *weighted: tuple[float, Scorer]) -> None:
        self._weighted = [(weight, scorer) for weight, scorer in weighted if weight]

    def log_probs(self) -> Tensor:
        return torch.stack([weight * scorer.log_probs() for weight, scorer in self._weighted]).sum(0)

    def advance(self, choice: Choice) -> None:
        for _, scorer in self._weighted:
            scorer.advance(choice)


class RepetitionPenalty:
    """Multiplies the log-probability of each token that a prefix holds, as transformers' beam search does."""

    def __init__(self, scorer: Scorer, penalty: float) -> None:
        self._scorer, self._penalty = scorer, penalty
        self._prefixes: Tensor | None = None  # (utterances, prefixes, length)

    def log_probs(self) -> Tensor:
        scores = self._scorer.log_probs()
        if self._prefixes is None:
            return scores
        return scores.scatter(-1, self._prefixes, self._penalty * scores.gather(-1, self._prefixes))

    def advance(self, choice: Choice) -> None:
        self._scorer.advance(choice)
        earlier = [] if self._prefixes is None else [choice.follow(self._prefixes)]
        self._prefixes = torch.cat([*earlier, choice.tokens[..., None]], -1)


def beam_search(
    scorer: Scorer,
    caps: Sequence[int],
    end: int,
    beam: int,
    nbest: int = 1,
    per_token: bool = False,
    length_penalty: float | None = None,
) -> list[NBest]:
    """Each utterance gets at most its cap of tokens, and leaves the batch as soon as it is settled.

    A hypothesis scores its log-probability over its length, counting `end`, to the power of `length_penalty`.
    Unset, that is 1 with `per_token`, and otherwise 0.
    """
    power = float(per_token) if length_penalty is None else length_penalty
    finished: list[NBest] = [[] for _ in caps]
    active = list(range(len(caps)))
    prefixes: list[list[tuple[int, ...]]] = [[()] for _ in caps]
    totals: Tensor | None = None
    # A sum can only fall, so a search may stop once its n best are ahead. A mean may yet rise.
    settled_by = beam if power > 0 else nbest
    for length in range(max(caps, default=-1) + 1):
        scores = scorer.log_probs()
        if totals is not None:
            scores = scores + totals[..., None]
        if capped := [position for position, row in enumerate(active) if caps[row] == length]:
            scores[capped, :, :end] = scores[capped, :, end + 1 :] = -torch.inf
        totals, best = scores.flatten(1).topk(min(beam, scores[0].numel()))
        parents, tokens = best // scores.shape[2], best % scores.shape[2]
        divisor, going = (length + 1) ** power, []
        on_host = zip(active, totals.tolist(), parents.tolist(), tokens.tolist(), strict=True)
        for position, (row, *columns) in enumerate(on_host):
            found, old, leader = finished[row], prefixes[row], -torch.inf
            prefixes[row] = []
            for total, parent, token in zip(*columns, strict=True):
                prefixes[row].append((*old[parent], token))
                if token != end:
                    leader = max(leader, total / divisor)
                elif total > -torch.inf:
                    found.append(_hypothesis(old[parent], total, divisor, caps[row]))
            found.sort(key=lambda hypothesis: -hypothesis.score)
            if leader > (found[settled_by - 1].score if len(found) >= settled_by else -torch.inf):
                going.append(position)
        if not going:
            break
        kept = torch.tensor(going) if len(going) < len(active) else None
        if kept is not None:
            active = [active[position] for position in going]
            totals, parents, tokens = totals[going], parents[going], tokens[going]
        totals = totals.masked_fill(tokens == end, -torch.inf)
        scorer.advance(Choice(kept, parents, tokens))
    # Nothing finishes where a diverged model gives NaN.
    return [found[:nbest] or [Hypothesis((), -torch.inf)] for found in finished]


def _hypothesis(tokens: tuple[int, ...], total: float, divisor: float, cap: int) -> Hypothesis:
    flags = {"capped": 0 < cap == len(tokens), "looping": loops(tokens)}
    raised = tuple(name for name in flags if flags[name])
    return Hypothesis(tokens, total / divisor, raised, confidence=math.exp(total / (len(tokens) + 1)))


def loops(tokens: Sequence[int]) -> bool:
    """Recognises the commonest way in which a decoder fails: saying one phrase over and over."""
    if len(tokens) < _LEAST_LOOP_TOKENS:
        return False
    for period in range(1, len(tokens) // _LEAST_LOOP_TURNS + 1):
        stretch, enough = period, max(_LEAST_LOOP_TOKENS, _LEAST_LOOP_TURNS * period)
        for earlier, later in zip(tokens, tokens[period:], strict=False):
            stretch = stretch + 1 if earlier == later else period
            if stretch >= enough:
                return True
    return False
