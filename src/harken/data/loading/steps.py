"""Turns a step of the plan into one rank's batches."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from harken.audio import remote_cache
from harken.audio.reading import AudioError
from harken.audio.source import Source
from harken.batch import Batch
from harken.data import timelines
from harken.data.loading.augmentation import Augmenter, DeviceAugmentation, Surroundings
from harken.data.loading.clips import Clips
from harken.data.loading.plan import Draws, Plan, device_batches, rank_share
from harken.data.loading.shards import fetch, fetch_soon
from harken.data.loading.speed import length_at
from harken.data.utterance import Problem, Utterance
from harken.sequences import Padded
from harken.text.timeline import Timeline

_MAX_THREADS = 8  # Each may hold a long recording, or a row group of Parquet.
_MOST_STEPS_AHEAD = 500


class StepBatches:
    """One rank's part of one step."""

    def __init__(
        self, batches: list[Batch], weight: float, seconds: float, unreadable: list[Problem]
    ) -> None:
        self.batches = batches
        self.weight = weight
        """1, or 0 for a stand-in batch that only keeps a rank with no utterances in step with the others."""
        self.seconds = seconds
        self.unreadable = unreadable

    @property
    def ids(self) -> list[str]:
        return [name for batch in self.batches for name in batch.ids] if self.weight else []

    def to(self, device: torch.device | str) -> "StepBatches":
        return StepBatches(
            [batch.to(device) for batch in self.batches], self.weight, self.seconds, self.unreadable
        )

    def pin_memory(self) -> "StepBatches":
        return StepBatches(
            [batch.pin_memory() for batch in self.batches], self.weight, self.seconds, self.unreadable
        )


class _Clip(NamedTuple):
    utterance: Utterance
    samples: np.ndarray
    surroundings: Surroundings
    """Already in `samples`, unless the device augments."""


@dataclass(frozen=True)
class StepLoader(torch.utils.data.Dataset[StepBatches]):
    """A dataset whose index is the optimizer step."""

    plan: Plan
    clips: Clips
    encode: Callable[[str], list[int]]
    augmenter: Augmenter
    device_seconds: float
    min_cost_seconds: float = 0.0
    """What the shortest clip counts for in `device_seconds`."""
    loss_seconds: np.ndarray | None = None
    """What each row's loss counts for there, beside its audio."""
    joined_seconds: np.ndarray | None = None
    """What each row counts for instead, if the model joins clips. A batch then has one language."""
    with_timelines: bool = False
    rank: int = 0
    num_ranks: int = 1
    _tokens: dict[int, np.ndarray] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __getitem__(self, step: int) -> StepBatches:
        draws = self._share(step)
        if shards := self.plan.shards:
            remote_cache.set_limit(shards.cache_mb)  # A spawned worker does not know it.
            # Half a window ahead, the last window is no longer read, and the next can take its place.
            ahead = self.plan.steps_per_epoch // (2 * shards.num_windows)
            fetch(source for source in self._to_fetch(draws) if source.storage == "bytes")
            fetch_soon(self._to_fetch(self._share(step + max(1, min(ahead, _MOST_STEPS_AHEAD)))))
        return self.load(draws)

    def _share(self, step: int) -> Draws:
        draws = self.plan.step(step)
        return draws.select(rank_share(self.costs(draws.seconds, draws.rows), self.rank, self.num_ranks))

    def _to_fetch(self, draws: Draws) -> list[Source]:
        corpus = self.clips.corpus
        rows = draws.rows[corpus.remote_rows[draws.rows]].tolist()
        return [corpus[row].source for row in rows if not self.clips.is_decoded(row)]

    def costs(self, seconds: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Of clips that last so long. Given their `rows`, of training on them."""
        costs = seconds.clip(min=self.min_cost_seconds)
        if rows is not None and self.joined_seconds is not None:
            return np.where(self._has_prompt[rows], costs, self.joined_seconds[rows])
        if rows is None or self.loss_seconds is None:
            return costs
        return costs + self.loss_seconds[rows] * seconds / self.plan.seconds[rows]

    @cached_property
    def _has_prompt(self) -> np.ndarray:
        """A prompt may leave no room in a window for another row's."""
        return self.clips.corpus.column("prompt").is_valid().to_numpy()

    def for_rank(self, rank: int, num_ranks: int) -> "StepLoader":
        return replace(self, rank=rank, num_ranks=num_ranks)

    def load(self, draws: Draws) -> StepBatches:
        results = self._read_all(draws)
        unreadable = [result for result in results if isinstance(result, Problem)]
        clips = {index: result for index, result in enumerate(results) if not isinstance(result, Problem)}
        if not clips:
            return StepBatches([self.stand_in()], 0.0, 0.0, unreadable)
        alike: dict[str | None, list[int]] = defaultdict(list)
        for index, clip in clips.items():
            alike[None if self.joined_seconds is None else clip.utterance.language].append(index)
        costs, batches = self.costs(draws.seconds, draws.rows), []
        for indices in map(np.array, alike.values()):
            for group in device_batches(costs[indices], self.device_seconds):
                members = indices[group]
                batches.append(self._batch(draws.select(members), [clips[row] for row in members.tolist()]))
        return StepBatches(batches, 1.0, float(draws.seconds[list(clips)].sum()), unreadable)

    def stand_in(self) -> Batch:
        """A second of silence with no text."""
        wanted = self.clips.input_format
        silence = torch.from_numpy(wanted.silence(wanted.sample_rate))
        no_text = Padded.from_rows([torch.zeros(0, dtype=torch.int64)])
        return Batch(
            ["stand-in"], Padded.from_rows([silence]), no_text, languages=[self.clips.corpus[0].language]
        )

    def _read_all(self, draws: Draws) -> list[_Clip | Problem]:
        """Decode on several threads. Cached clips need only their speed, which is too quick to gain by it."""
        rows, speeds, seeds = draws.rows.tolist(), draws.speeds.tolist(), draws.seeds.tolist()
        decodes = self.augmenter.changes_clips or not all(map(self.clips.is_decoded, rows))
        num_threads = min(torch.get_num_threads(), _MAX_THREADS)
        # Ctrl-C can stop a command only on the main thread.
        if not decodes or num_threads == 1 or self.clips.corpus.runs_commands:
            return list(map(self._read, rows, speeds, seeds))
        with ThreadPoolExecutor(num_threads) as pool:
            return list(pool.map(self._read, rows, speeds, seeds))

    def _read(self, row: int, speed: float, seed: int) -> _Clip | Problem:
        utterance, later = self.clips.corpus[row], self.augmenter.on_device
        try:
            samples = self.clips.read(row, 1.0 if later else speed, utterance.source)
            drawn = self.augmenter.draw(length_at(len(samples), speed) if later else len(samples), seed)
        except AudioError as error:
            return Problem(utterance.file, utterance.line, utterance.id, error.reason, str(error))
        return _Clip(utterance, samples if later else drawn.around(samples), drawn)

    def _batch(self, draws: Draws, clips: list[_Clip]) -> Batch:
        rows, (utterances, samples, drawn) = draws.rows.tolist(), zip(*clips, strict=True)
        keys = list(zip(rows, draws.speeds.tolist(), strict=True))
        return Batch(
            [utterance.id for utterance in utterances],
            Padded.from_rows(list(map(torch.from_numpy, samples))),
            Padded.from_rows(list(map(self._targets, rows, utterances))),
            draws.seeds.tolist(),
            languages=[utterance.language for utterance in utterances],
            prompts=[utterance.prompt for utterance in utterances],
            timelines=list(map(self._timeline, rows, utterances)) if self.with_timelines else None,
            keys=None if self.augmenter.changes_clips else keys,
            augmentation=DeviceAugmentation(draws.speeds, drawn) if self.augmenter.on_device else None,
        )

    def _timeline(self, row: int, utterance: Utterance) -> Timeline:
        return timelines.read(utterance, self.clips.corpus[max(row - 1, 0)], self.encode)

    def _targets(self, row: int, utterance: Utterance) -> torch.Tensor:
        if (tokens := self._tokens.get(row)) is None:
            tokens = np.array(self.encode(utterance.text), np.int64)
            if self.clips.fits_in_memory:  # Beside its audio, a text takes no room to speak of.
                self._tokens[row] = tokens
        return torch.from_numpy(tokens)
