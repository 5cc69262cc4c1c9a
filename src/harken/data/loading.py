"""Turns a step of the plan into one rank's batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from harken.audio.reading import AudioError
from harken.batch import Batch
from harken.data.augmentation import Augmenter
from harken.data.clips import Clips
from harken.data.plan import Draws, Plan, device_batches, rank_share
from harken.data.utterance import Problem
from harken.sequences import Padded


class Share:
    """One rank's part of one step."""

    def __init__(
        self, batches: list[Batch], weight: float, seconds: float, unreadable: list[Problem]
    ) -> None:
        self.batches = batches
        self.weight = weight
        """1, or 0 for a stand-in batch that only keeps a rank with no utterances in step with the others."""
        self.seconds = seconds
        self.unreadable = unreadable

    def to(self, device: torch.device | str) -> "Share":
        return Share([batch.to(device) for batch in self.batches], self.weight, self.seconds, self.unreadable)

    def pin_memory(self) -> "Share":
        return Share(
            [batch.pin_memory() for batch in self.batches], self.weight, self.seconds, self.unreadable
        )


@dataclass(frozen=True)
class StepLoader(torch.utils.data.Dataset[Share]):
    """A dataset whose index is the optimizer step."""

    plan: Plan
    clips: Clips
    encode: Callable[[str], list[int]]
    augmenter: Augmenter
    device_seconds: float
    min_cost_seconds: float = 0.0
    """What the shortest clip counts for in `device_seconds`."""
    rank: int = 0
    num_ranks: int = 1

    def __getitem__(self, step: int) -> Share:
        draws = self.plan.step(step)
        return self.load(draws.select(rank_share(self.costs(draws.seconds), self.rank, self.num_ranks)))

    def costs(self, seconds: np.ndarray) -> np.ndarray:
        return seconds.clip(min=self.min_cost_seconds)

    def for_rank(self, rank: int, num_ranks: int) -> "StepLoader":
        return replace(self, rank=rank, num_ranks=num_ranks)

    def load(self, draws: Draws) -> Share:
        utterances = [self.clips.corpus[row] for row in draws.rows.tolist()]
        clips: dict[int, np.ndarray] = {}
        unreadable = []
        for index, utterance in enumerate(utterances):
            try:
                clip = self.clips.read(int(draws.rows[index]), float(draws.speeds[index]))
                clips[index] = self.augmenter(clip, int(draws.seeds[index]))
            except AudioError as error:
                unreadable.append(
                    Problem(utterance.file, utterance.line, utterance.id, error.reason, str(error))
                )
        if not clips:
            return Share([self.stand_in()], 0.0, 0.0, unreadable)
        readable = np.array(list(clips))
        batches = []
        for group in device_batches(self.costs(draws.seconds[readable]), self.device_seconds):
            members = readable[group].tolist()
            inputs = [torch.from_numpy(clips[index]) for index in members]
            targets = [
                torch.tensor(self.encode(utterances[index].text), dtype=torch.int64) for index in members
            ]
            ids, seeds = [utterances[index].id for index in members], draws.seeds[members].tolist()
            keys = list(zip(draws.rows[members].tolist(), draws.speeds[members].tolist(), strict=True))
            batches.append(
                Batch(
                    ids,
                    Padded.from_rows(inputs),
                    Padded.from_rows(targets),
                    seeds,
                    languages=[utterances[index].language for index in members],
                    keys=None if self.augmenter.changes_clips else keys,
                )
            )
        return Share(batches, 1.0, float(draws.seconds[readable].sum()), unreadable)

    def stand_in(self) -> Batch:
        """A second of silence with no text."""
        wanted = self.clips.input_format
        silence = torch.from_numpy(wanted.silence(wanted.sample_rate))
        no_text = Padded.from_rows([torch.zeros(0, dtype=torch.int64)])
        return Batch(
            ["stand-in"], Padded.from_rows([silence]), no_text, languages=[self.clips.corpus[0].language]
        )
