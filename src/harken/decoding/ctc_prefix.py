"""CTC as a scorer of prefixes: the probability of all the label sequences that start with one.

Watanabe and others (2017) give the recursions. Here each is a cumulative sum or a matrix product, so there is
no loop over time and every class is scored, not just a shortlist. That takes float64.
"""

import torch
from torch import Tensor
from torch.nn import functional

from harken.decoding.beam import Choice
from harken.sequences import Padded

_NEVER = -1e4  # A finite stand-in for the logarithm of 0, which sums can be taken from again.


class CtcPrefixScorer:
    """The blank is the last class, and its column scores the end of the text."""

    def __init__(self, log_probs: Padded) -> None:
        # Padding, and one more frame so that there is always one, is a certain blank: it changes no sum.
        frames = functional.pad(log_probs.grid().double().clamp(min=_NEVER), (0, 0, 0, 1))
        valid = functional.pad(log_probs.mask, (0, 1))
        self._log_probs = frames.mT.contiguous()  # (utterances, classes, time)
        self._probs = frames.exp() * valid[..., None]
        self._padding = ~valid[:, None]
        self._blanks = _elapsed(self._log_probs[:, -1:])
        # (utterances, prefixes, time + 1): the first t frames say the prefix, and end in a blank or not.
        self._in_blank = self._blanks
        self._in_token = torch.full_like(self._blanks, -torch.inf)
        self._last = torch.full((len(frames), 1), frames.shape[2] - 1, device=frames.device)
        self._total = frames.new_zeros(len(frames), 1)

    def log_probs(self) -> Tensor:
        said = torch.logaddexp(self._in_blank, self._in_token)
        ready = said[..., :-1].masked_fill(self._padding, -torch.inf)
        peak = ready.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
        self._totals = ((ready - peak).exp() @ self._probs).log() + peak
        # The same token again needs a blank in between.
        again = (self._in_blank[..., :-1] + self._of(self._last)).masked_fill(self._padding, -torch.inf)
        self._totals.scatter_(-1, self._last[..., None], again.logsumexp(-1, keepdim=True))
        self._totals[..., -1] = said[..., -1]
        gains = self._totals - self._total[..., None]
        return gains.nan_to_num(nan=-torch.inf, neginf=-torch.inf).float()

    def advance(self, choice: Choice) -> None:
        self._log_probs, self._probs, self._padding, self._blanks = map(
            choice.keep, (self._log_probs, self._probs, self._padding, self._blanks)
        )
        in_blank, in_token = choice.follow(self._in_blank), choice.follow(self._in_token)
        repeats = (choice.follow(self._last) == choice.tokens)[..., None]
        ready = torch.where(repeats, in_blank, torch.logaddexp(in_blank, in_token))
        in_token = _hold(ready, _elapsed(self._of(choice.tokens)))
        self._in_token = in_token.masked_fill(functional.pad(self._padding, (1, 0)), -torch.inf)
        self._in_blank = _hold(self._in_token, self._blanks)
        self._total = choice.follow(self._totals).gather(-1, choice.tokens[..., None])[..., 0]
        self._last = choice.tokens

    def _of(self, tokens: Tensor) -> Tensor:
        """(utterances, prefixes, time): each frame's log-probability of a prefix's token."""
        return self._log_probs[torch.arange(len(tokens), device=tokens.device)[:, None], tokens]


def _elapsed(log_probs: Tensor) -> Tensor:
    return functional.pad(log_probs.cumsum(-1), (1, 0))


def _hold(entering: Tensor, elapsed: Tensor) -> Tensor:
    """Sum over the times at which a path enters a symbol, and then stays in it up to each later time."""
    held = elapsed[..., 1:] + (entering - elapsed)[..., :-1].logcumsumexp(-1)
    return functional.pad(held, (1, 0), value=-torch.inf)
