"""The likeliest label sequences under CTC, by the cheapest of three searches that the options allow.

Greedy search collapses each frame's best class. Beam search goes a token at a time, batched on the device.
When an n-gram model or hot words score the text too, or the audio is live, it goes a frame at a time, on
the host.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from harken.decoding.alignment import align
from harken.decoding.beam import Choice, beam_search
from harken.decoding.bias import Bias, State
from harken.decoding.search import Hypothesis, NBest, Search, Span
from harken.sequences import Padded

_NEVER = -math.inf
_FLOOR = -1e4  # A finite stand-in for the logarithm of 0, which sums can be taken from again.


def ctc_search(log_probs: Padded, search: Search, pieces: Sequence[str]) -> list[NBest]:
    """The blank is the last class, after the `pieces`. A beam of 1 takes the best class of each frame."""
    blank, beam = log_probs.data.shape[-1] - 1, search.beam or 1
    if search.is_biased:
        bias = Bias(search, pieces)
        return [biased_search(row.numpy(), bias, beam, search.nbest) for row in log_probs.to("cpu").rows()]
    if beam == 1:
        return [[hypothesis] for hypothesis in ctc_greedy(log_probs, blank)]
    found = beam_search(CtcPrefixScorer(log_probs), log_probs.lengths.tolist(), blank, beam, search.nbest)
    # CTC can neither loop nor run on, so whatever it repeats was spoken.
    return [[replace(hypothesis, flags=()) for hypothesis in hypotheses] for hypotheses in found]


def ctc_greedy(log_probs: Padded, blank: int) -> list[Hypothesis]:
    scores, paths = (log_probs.with_data(best).to("cpu").rows() for best in log_probs.data.max(-1))
    # Repeats merge before blanks go, so that a blank keeps a doubled token apart.
    texts = [tuple(token for token in path.unique_consecutive().tolist() if token != blank) for path in paths]
    return [Hypothesis(text, float(score.sum())) for text, score in zip(texts, scores, strict=True)]


def log_likelihoods(log_probs: Tensor, texts: Sequence[Sequence[int]]) -> list[float]:
    """Of each text, over all its paths through one utterance's (frames, classes). None is below the floor."""
    if not len(log_probs):
        return [_FLOOR if text else 0.0 for text in texts]
    frames = log_probs[:, None].expand(-1, len(texts), -1)
    tokens = torch.tensor(
        [token for text in texts for token in text], dtype=torch.int64, device=frames.device
    )
    lengths = [len(frames)] * len(texts), list(map(len, texts))
    losses = functional.ctc_loss(frames, tokens, *lengths, frames.shape[2] - 1, reduction="none")  # type: ignore[arg-type]
    return (-losses).clamp(min=_FLOOR).tolist()


class CtcPrefixScorer:
    """The probability of all the label sequences that start with a prefix. The blank's column scores the end.

    Watanabe and others (2017) give the recursions. Here each is a cumulative sum or a matrix product, so
    there is no loop over time and every class is scored, not just a shortlist. That takes float64.
    """

    def __init__(self, log_probs: Padded) -> None:
        # Padding, and one more frame so that there is always one, is a certain blank: it changes no sum.
        frames = functional.pad(log_probs.grid().double().clamp(min=_FLOOR), (0, 0, 0, 1))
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
    search = _FrameSearch(bias, beam)
    search.advance(log_probs)
    return search.best(nbest)


class _FrameSearch:
    def __init__(self, bias: Bias, beam: int) -> None:
        self.bias, self.beam = bias, beam
        # Each prefix has the log-probabilities of ending in a blank, and of ending in its last token.
        self.prefixes = {_Prefix(None, -1, bias.start(), 0.0): (0.0, _NEVER)}

    def advance(self, log_probs: np.ndarray) -> None:
        prefixes, bias, beam = self.prefixes, self.bias, self.beam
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
            prefixes = dict(
                heapq.nlargest(beam, grown.items(), key=lambda item: _add(*item[1]) + item[0].guess)
            )
        self.prefixes = prefixes

    def best(self, count: int, ended: bool = True) -> NBest:
        """Until the text has `ended`, its last word may yet go on."""
        scores = {
            prefix: _add(*ends) + (self.bias.final(prefix.state) if ended else prefix.guess)
            for prefix, ends in self.prefixes.items()
        }
        return [
            Hypothesis(each.tokens(), scores[each])
            for each in heapq.nlargest(count, scores, scores.__getitem__)
        ]


class LiveCtcSearch:
    """Searches an utterance whose frames are still arriving. Its best hypothesis has spans."""

    def __init__(self, search: Search, pieces: Sequence[str]) -> None:
        self._width, self._blank = search.beam or 1, len(pieces)
        self._bias = Bias(search, pieces) if self._width > 1 or search.is_biased else None
        self.restart()

    def restart(self) -> None:
        """For the next utterance. The n-gram model and the hot words are not read again."""
        self._beam = _FrameSearch(self._bias, self._width) if self._bias else None
        self._log_probs: list[np.ndarray] = []
        self._aligned = Hypothesis((), 0.0)
        # The best class of each frame.
        self._tokens: list[int] = []
        self._spans: list[Span] = []
        self._num_frames, self._score = 0, 0.0

    def advance(self, log_probs: Tensor) -> None:
        if self._beam:
            self._log_probs.append(frames := log_probs.cpu().numpy())
            self._beam.advance(frames)
            if (frames.argmax(1) != self._blank).any():  # The last token may have gone on.
                self._aligned = Hypothesis((), 0.0)
            return
        for score, token in zip(*(best.tolist() for best in log_probs.max(-1)), strict=True):
            span = Span(self._num_frames, self._num_frames + 1, math.exp(score))
            if self._tokens[-1:] == [token] and (last := self._spans[-1]).stop == span.start:
                self._spans[-1] = Span(last.start, span.stop, max(last.probability, span.probability))
            elif token != self._blank and not math.isnan(score):
                self._tokens.append(token)
                self._spans.append(span)
            self._num_frames, self._score = span.stop, self._score + score

    def best(self, count: int, ended: bool) -> NBest:
        if not self._beam:
            return [Hypothesis(tuple(self._tokens), self._score, spans=tuple(self._spans))]
        best, *others = self._beam.best(count, ended)
        if best.tokens and best.tokens != self._aligned.tokens:
            self._aligned = replace(best, spans=align(np.concatenate(self._log_probs), best.tokens))
        return [replace(best, spans=self._aligned.spans) if best.tokens else best, *others]


def _add(first: float, second: float) -> float:
    """The sum of two probabilities, in logarithms."""
    high, low = (first, second) if first > second else (second, first)
    return high if low == _NEVER else high + math.log1p(math.exp(low - high))
