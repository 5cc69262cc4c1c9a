"""Greedy and beam search for a transducer. Each step runs the predictor and joiner once for the batch."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harken.decoding.beam import loops
from harken.decoding.bias import Bias, State
from harken.decoding.search import Hypothesis, NBest, Search, Span
from harken.nn.transducer import Joiner, Predictor
from harken.sequences import Padded

_LEAST_TOKENS_TRIED = 8
_ARCS_PER_BEAM = 4  # More than the beam, since some merge, and a bias has yet to rank them.
# A transducer that has missed a word can stay mute at little cost, and an n-gram model charges for every
# word. So the empty text would win, if paths were followed that have given up more than this to say nothing.
_MOST_GIVEN_UP = 4.0


class TransducerOutput(NamedTuple):
    """What the head named `transducer` gives for a batch."""

    frames: Padded
    """As the joiner projects them."""
    predictor: Predictor
    joiner: Joiner
    pieces: Sequence[str]
    caps: Sequence[int]
    """The most tokens for each row."""
    max_symbols_per_frame: int


@dataclass(slots=True, eq=False)
class _Text:
    """The predictor reads its last token only when a path with this text is to be extended."""

    tokens: tuple[int, ...]
    state: Tensor
    bias_state: State
    guess: float = 0.0
    prediction: Tensor | None = None


class _Path(NamedTuple):
    row: int
    text: _Text
    frame: int = 0
    score: float = 0.0
    spans: tuple[Span, ...] = ()
    symbols: int = 0
    """Those written since it came to this frame."""
    given_up: float = 0.0
    """The log-probability by which its blanks fell short of the likeliest arcs, since its last token."""

    @property
    def rank(self) -> float:
        return self.score + self.text.guess


_Pool = dict[tuple[int, tuple[int, ...]], _Path]
"""One row's paths, by their frame and their tokens."""


def transducer_search(search: Search, output: TransducerOutput) -> list[NBest]:
    searcher = _searcher(search, output)
    searcher.run()
    return searcher.best(search.nbest)


class LiveTransducerSearch:
    """Searches an utterance whose frames are still arriving. Its hypotheses have spans."""

    def __init__(
        self, search: Search, output_for: Callable[[Tensor], TransducerOutput], no_frames: Tensor
    ) -> None:
        """`output_for` gives that of one row, from all its projected frames so far."""
        self._output_for, self._no_frames = output_for, no_frames
        self._searcher = _searcher(search.model_copy(update={"timestamps": True}), output_for(no_frames))
        self._searcher.is_live = True
        self.restart()

    def restart(self) -> None:
        """For the next utterance. The n-gram model and the hot words are not read again."""
        self._frames = self._no_frames
        self._searcher.output, self._searcher.lengths = self._output_for(self._frames), [0]
        self._searcher.restart()

    def advance(self, frames: Tensor) -> None:
        self._frames = torch.cat([self._frames, frames])
        self._searcher.output, self._searcher.lengths = self._output_for(self._frames), [len(self._frames)]
        self._searcher.run()

    def best(self, count: int, ended: bool) -> NBest:
        return self._searcher.best(count, ended)[0]


def _searcher(search: Search, output: TransducerOutput) -> "_Greedy | _Beam":
    greedy = (search.beam or 1) == 1 and not search.is_biased
    return (_Greedy if greedy else _Beam)(search, output)


class _Searcher:
    """What the two searches share: scoring paths, extending them, and turning them into hypotheses."""

    is_live = False
    """Whether more frames may come, so that a duration can reach beyond those at hand."""

    def __init__(self, search: Search, output: TransducerOutput) -> None:
        self.search, self.output, self.blank = search, output, output.joiner.blank
        self.lengths, self.durations = output.frames.lengths.tolist(), output.joiner.durations or (0,)
        self.bias = Bias(search, output.pieces) if search.is_biased else None

    def starts(self) -> list[_Path]:
        states = self.output.predictor.start(), self.bias.start() if self.bias else State(None, "", "", 0.0)
        return [_Path(row, _Text((), *states)) for row in range(len(self.lengths))]

    def log_probs(self, paths: Sequence[_Path]) -> tuple[Tensor, Tensor]:
        """(paths, classes) and (paths, durations). An RNN-T has one duration, which is certain."""
        frames, predictor, joiner, *_ = self.output
        if unread := list(dict.fromkeys(path.text for path in paths if path.text.prediction is None)):
            last = [text.tokens[-1] if text.tokens else self.blank for text in unread]
            states = torch.stack([text.state for text in unread])
            outputs, states = predictor.step(torch.tensor(last, device=frames.device), states)
            outputs = joiner.prediction_projection(outputs)
            for text, prediction, state in zip(unread, outputs, states, strict=True):
                text.prediction, text.state = prediction, state
        places = torch.tensor([path.row * frames.width + path.frame for path in paths], device=frames.device)
        predictions = torch.stack([path.text.prediction for path in paths])  # type: ignore[misc]
        classes, durations = joiner(frames.data.flatten(0, 1)[places], predictions)
        return classes, durations if joiner.durations else classes.new_zeros(len(paths), 1)

    def extend(
        self, path: _Path, label: int, duration: int, label_score: float, duration_score: float
    ) -> _Path:
        """A blank takes a frame at least, and so does the last token that a frame is allowed."""
        row, text, frame, score, spans, symbols, _ = path
        stop, score = frame + max(duration, 1), score + label_score + duration_score
        if not self.is_live:
            stop = min(stop, self.lengths[row])
        if label == self.blank:
            return _Path(row, text, stop, score, spans)
        text = _Text((*text.tokens, label), text.state, text.bias_state)
        if self.bias:
            text.bias_state = self.bias.extend(text.bias_state, label)
            text.guess = self.bias.guess(text.bias_state)
        spans = (*spans, Span(frame, stop, math.exp(label_score)))
        if duration or symbols + 1 == self.output.max_symbols_per_frame:
            return _Path(row, text, stop, score, spans)
        return _Path(row, text, frame, score, spans, symbols + 1)

    def is_capped(self, path: _Path) -> bool:
        return len(path.text.tokens) >= self.output.caps[path.row]

    def hypothesis(self, path: _Path, ended: bool) -> Hypothesis:
        tokens, spans = path.text.tokens, path.spans
        flags = {"capped": self.is_capped(path), "looping": loops(tokens)}
        # Tokens of one frame would overlap, so each ends where the next begins.
        apart = [span._replace(stop=min(span.stop, after.start)) for span, after in pairwise(spans)]
        return Hypothesis(
            tokens,
            path.score + self.bias.final(path.text.bias_state) if self.bias and ended else path.rank,
            tuple(name for name in flags if flags[name]),
            (*apart, *spans[-1:]) if self.search.timestamps else (),
            math.prod(span.probability ** (1 / len(spans)) for span in spans) if spans else None,
        )


class _Greedy(_Searcher):
    """Each row goes at its own pace, and leaves the batch at its last frame."""

    def __init__(self, search: Search, output: TransducerOutput) -> None:
        super().__init__(search, output)
        self.restart()

    def restart(self) -> None:
        self.paths = self.starts()

    def run(self) -> None:
        paths = self.paths
        while going := [p for p in paths if p.frame < self.lengths[p.row] and not self.is_capped(p)]:
            classes, durations = (each.max(-1) for each in self.log_probs(going))
            best = torch.stack([classes.indices, durations.indices, classes.values, durations.values], 1)
            for path, (label, index, *scores) in zip(going, best.tolist(), strict=True):
                if math.isnan(scores[0]):  # A diverged model writes nothing.
                    label, scores = self.blank, [-math.inf, 0.0]
                paths[path.row] = self.extend(path, int(label), self.durations[int(index)], *scores)

    def best(self, count: int, ended: bool = True) -> list[NBest]:
        return [[self.hypothesis(path, ended)] for path in self.paths]


class _Beam(_Searcher):
    """Extends each row's earliest paths. Those that meet at a frame with the same text add their chances."""

    def __init__(self, search: Search, output: TransducerOutput) -> None:
        super().__init__(search, output)
        self.beam = search.beam or 1
        # How far below the best a path is still followed. A list needs its unlikely entries too.
        self.margin = 2 * (5 + math.log(self.beam)) if search.nbest == 1 else math.inf
        self.restart()

    def restart(self) -> None:
        self.pools: list[_Pool] = [{(0, ()): path} for path in self.starts()]

    def run(self) -> None:
        pools = self.pools
        while groups := list(filter(None, map(self._take_earliest, pools, self.lengths))):
            labels, scores, durations = self._arcs(list(chain.from_iterable(groups)))
            ends = np.cumsum([len(group) for group in groups])
            for group, end in zip(groups, ends, strict=True):
                own = slice(end - len(group), end)
                _merge(
                    pools[group[0].row],
                    self._best_extensions(group, labels[own], scores[own], durations[own]),
                )

    def best(self, count: int, ended: bool = True) -> list[NBest]:
        lists = []
        for pool, length in zip(self.pools, self.lengths, strict=True):
            final: _Pool = {}  # Live paths may have gone past the last frame, each by its own duration.
            _merge(final, (path._replace(frame=length) for path in pool.values()))
            paths = final.values() if ended else heapq.nlargest(count, final.values(), lambda path: path.rank)
            lists.append(
                sorted((self.hypothesis(path, ended) for path in paths), key=lambda found: -found.score)
            )
        # Nothing finishes where a diverged model gives NaN.
        return [found[:count] or [Hypothesis((), -math.inf)] for found in lists]

    def _take_earliest(self, pool: _Pool, length: int) -> list[_Path]:
        """Those that the beam keeps. Paths further on compete with them, since a score only falls."""
        if not pool:
            return []
        by_text = {path.text.tokens: path.rank for path in sorted(pool.values(), key=lambda path: path.rank)}
        leaders = heapq.nlargest(self.beam, by_text.values())
        floor = max(leaders[0] - self.margin, leaders[-1] if len(leaders) == self.beam else -math.inf)
        while (frame := min(pool)[0]) < length:
            earliest = [pool.pop(key) for key in list(pool) if key[0] == frame]
            if kept := [path for path in earliest if path.rank >= floor]:
                return heapq.nlargest(self.beam, kept, key=lambda path: path.rank)
        return []

    def _arcs(self, paths: list[_Path]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each path, the blank and the likeliest tokens, their scores, and those of the durations."""
        classes, durations = self.log_probs(paths)
        tokens = classes[:, :-1].topk(min(max(self.beam, _LEAST_TOKENS_TRIED), self.blank)).indices
        labels = torch.cat([tokens.new_full((len(paths), 1), self.blank), tokens], 1)
        return labels.cpu().numpy(), classes.gather(1, labels).cpu().numpy(), durations.cpu().numpy()

    def _best_extensions(
        self, paths: list[_Path], labels: np.ndarray, scores: np.ndarray, durations: np.ndarray
    ) -> Iterable[_Path]:
        ranks = (
            np.array([path.rank for path in paths])[:, None, None] + scores[..., None] + durations[:, None]
        )
        ranks[list(map(self.is_capped, paths)), 1:] = -np.inf
        if len(self.durations) > 1:  # TDT has no blank that stays at its frame.
            ranks[:, 0, 0] = -np.inf
        given_up = (ranks.max((1, 2)) + [path.given_up for path in paths])[:, None] - ranks[:, 0]
        if self.search.lm:
            ranks[:, 0][given_up > _MOST_GIVEN_UP] = -np.inf
        likely = np.flatnonzero(ranks > ranks.max() - self.margin)
        best = likely[np.argsort(-ranks.flat[likely], kind="stable")[: _ARCS_PER_BEAM * self.beam]]
        for path, label, duration in np.transpose(np.unravel_index(best, ranks.shape)).tolist():
            arc = labels.item(path, label), self.durations[duration]
            longer = self.extend(paths[path], *arc, scores.item(path, label), durations.item(path, duration))
            yield longer if label else longer._replace(given_up=given_up.item(path, duration))


def _merge(pool: _Pool, paths: Iterable[_Path]) -> None:
    """The likelier of two paths gives the times."""
    for path in paths:
        key = path.frame, path.text.tokens
        if other := pool.get(key):
            path, other = (path, other) if path.score > other.score else (other, path)
            path = path._replace(score=path.score + math.log1p(math.exp(other.score - path.score)))
        pool[key] = path
