"""Which utterances each optimizer step trains on: a pure function of the seed and the step's number.

Nothing here knows the number of devices. They take shares of a step, so they cannot change the experiment,
and resuming is a seek.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from harken.data.loading.shards import Shards

_JITTER = 0.03  # A clip may trade places with those whose duration is within this share of its own.


class _Stream(IntEnum):
    """Keeps the random numbers of different purposes apart."""

    EPOCH = 0
    STEP = 1
    CORPUS = 2
    SHARDS = 3


@dataclass(frozen=True)
class Draws:
    """Utterances to train on, as parallel arrays."""

    rows: np.ndarray
    speeds: np.ndarray
    seconds: np.ndarray
    """After the change of speed."""
    seeds: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, which: np.ndarray | slice) -> "Draws":
        return Draws(self.rows[which], self.speeds[which], self.seconds[which], self.seeds[which])


@dataclass(frozen=True)
class _Epoch:
    number: int
    rows: np.ndarray
    speeds: np.ndarray
    bounds: np.ndarray
    """(steps, 2): where each step starts and ends in `rows`."""


class Plan:
    """Steps of about `batch_seconds` of audio, made of clips of like duration.

    `seconds` holds an array for each corpus, and rows are numbered through all of them. With `weights`, each
    corpus gets that share of the audio. Without, an epoch holds every utterance exactly once.
    `text_seconds` is the audio that would cost as much as each row's text, where that is not negligible.
    Where the rows lie in `shards` that the cache cannot hold, an epoch passes through them a few at a time.
    """

    def __init__(
        self,
        seconds: Sequence[np.ndarray],
        batch_seconds: float,
        seed: int,
        speeds: Sequence[float] = (1.0,),
        weights: Sequence[float] | None = None,
        text_seconds: np.ndarray | None = None,
        shards: Shards | None = None,
    ) -> None:
        self.seconds = np.concatenate(seconds).astype(np.float32)
        self.batch_seconds, self.seed, self.speeds = batch_seconds, seed, np.array(speeds)
        self._text_seconds, self.shards = text_seconds, shards
        totals = np.array([part.sum() for part in seconds])
        self._sizes = np.array([len(part) for part in seconds])
        passes = totals.sum() / totals * weights / np.sum(weights) if weights else np.ones(len(totals))
        self._quotas = np.maximum(np.round(self._sizes * passes), 1).astype(int)
        epoch_seconds = np.sum(totals * self._quotas / self._sizes) * np.mean(1 / self.speeds)
        self.steps_per_epoch = int(min(np.ceil(epoch_seconds / batch_seconds), self._quotas.sum()))
        self._spread = self._neighbourhoods()
        self._latest: list[_Epoch] = []

    def step(self, step: int) -> Draws:
        """The utterances of a step, counted from 0."""
        number, index = divmod(step, self.steps_per_epoch)
        if not (epoch := next((epoch for epoch in self._latest if epoch.number == number), None)):
            epoch = self._epoch(number)
            self._latest = [*self._latest[-1:], epoch] if self.shards else [epoch]  # Fetching looks ahead.
        span = slice(*epoch.bounds[index])
        rows, speeds = epoch.rows[span], self.speeds[epoch.speeds[span]]
        seeds = self._random(_Stream.STEP, step).integers(2**63, size=len(rows))
        return Draws(rows, speeds, self.seconds[rows] / speeds, seeds)

    def _epoch(self, number: int) -> _Epoch:
        random = self._random(_Stream.EPOCH, number)
        rows = np.concatenate([self._draw(corpus, number) for corpus in range(len(self._sizes))])
        # Speeds come first, so that clips are grouped and budgeted by the length that they will really have.
        speeds = random.integers(len(self.speeds), size=len(rows), dtype=np.uint8)
        seconds = self.seconds[rows] / self.speeds.astype(np.float32)[speeds]
        sizes = seconds + self._spread[rows] * (random.random(len(rows), np.float32) - 0.5)
        if self._text_seconds is not None:
            sizes += self._text_seconds[rows]
        windows = self._windows(rows, number)
        # Every other window runs from long to short, so a step that spans two has clips of like duration too.
        order = (
            np.argsort(sizes, kind="stable")
            if windows is None
            else np.lexsort((np.where(windows % 2, -sizes, sizes), windows))
        )
        edges = _equal_parts(seconds[order], self.steps_per_epoch)
        bounds = random.permutation(np.stack([edges[:-1], edges[1:]], axis=1))
        if windows is not None:
            firsts, lasts = windows[order[bounds[:, 0]]], windows[order[bounds[:, 1] - 1]]
            bounds = bounds[np.argsort(firsts + lasts, kind="stable")]
        return _Epoch(number, rows[order], speeds[order], bounds)

    def _windows(self, rows: np.ndarray, epoch: int) -> np.ndarray | None:
        """Each row's. The shards of each corpus are spread evenly through the epoch, as are other rows."""
        if not self.shards or self.shards.num_windows == 1:
            return None
        random, codes = self._random(_Stream.SHARDS, epoch), self.shards.codes
        places = np.empty(len(self.shards.sizes))
        for part in np.split(codes, self._sizes.cumsum()[:-1]):
            own = random.permutation(np.unique(part[part >= 0]))
            places[own] = (np.arange(len(own)) + random.random(len(own))) / max(1, len(own))
        used, windows = np.unique(self.shards.windows(np.argsort(places)), return_inverse=True)
        return np.where(codes[rows] < 0, random.integers(len(used), size=len(rows)), windows[codes[rows]])

    def _draw(self, corpus: int, epoch: int) -> np.ndarray:
        """An epoch's stretch of a corpus's endless shuffles, so no row returns before all have had a turn."""
        size, quota = self._sizes[corpus], self._quotas[corpus]
        first, skip = divmod(epoch * quota, size)
        passes = range(first, first + -(-(skip + quota) // size))
        stream = [self._random(_Stream.CORPUS, corpus, number).permutation(size) for number in passes]
        return np.concatenate(stream)[skip : skip + quota] + self._sizes[:corpus].sum()

    def _neighbourhoods(self) -> np.ndarray:
        """How far each duration is blurred before sorting: enough to reach into the neighbouring steps."""
        order = np.argsort(self.seconds, kind="stable")
        ordered = self.seconds[order]
        elapsed = np.cumsum(ordered, dtype=np.float64)
        below = np.searchsorted(elapsed, elapsed - ordered - self.batch_seconds)
        above = np.searchsorted(elapsed, elapsed + self.batch_seconds).clip(max=len(order) - 1)
        spread = np.empty_like(self.seconds)
        spread[order] = np.maximum(ordered[above] - ordered[below], _JITTER * ordered)
        return spread

    def _random(self, stream: _Stream, *numbers: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(stream, *numbers)))


def _equal_parts(seconds: np.ndarray, count: int) -> np.ndarray:
    """The `count + 1` edges that cut `seconds` into parts of nearly equal sum, none of them empty."""
    ends = np.cumsum(seconds, dtype=np.float64)
    edges = np.searchsorted(ends - seconds / 2, np.linspace(0, ends[-1], count + 1))
    index = np.arange(count + 1)
    return np.maximum.accumulate(np.minimum(edges - index, len(seconds) - count)) + index


def rank_share(seconds: np.ndarray, rank: int, num_ranks: int) -> np.ndarray:
    """The indices that fall to `rank` when each clip, longest first, goes to the least loaded rank."""
    loads = [(0.0, owner) for owner in range(num_ranks)]
    owners = np.empty(len(seconds), int)
    for index in np.argsort(-seconds, kind="stable").tolist():
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + float(seconds[index]), loads[0][1]))
    return np.flatnonzero(owners == rank)


def device_batches(seconds: np.ndarray, device_seconds: float) -> Iterator[np.ndarray]:
    """Group indices, longest first, so that each group with its padding fits. A longer clip goes alone."""
    order = np.argsort(-seconds, kind="stable")
    while len(order):
        count = max(1, int(device_seconds / max(seconds[order[0]], 0.01)))
        yield order[:count]
        order = order[count:]
