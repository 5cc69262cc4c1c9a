"""The one datamodule. It walks the plan, from the step that the Trainer has reached."""

import math
import time
from collections import UserList
from collections.abc import Iterator
from itertools import count, islice
from typing import Literal

from lightning import LightningDataModule, Trainer

from harken.data.loading.clips import Clips
from harken.data.loading.steps import StepBatches, StepLoader
from harken.data.loading.workers import count_workers, start_workers
from harken.training.preparation import Prepared
from harken.training.streams import mixed

_SECONDS_AHEAD = 500
_TRIAL_ROWS = 8


class SpeechData(LightningDataModule):
    """A training batch is a rank's part of one step. A validation or test batch is all the sets, whole."""

    def __init__(self, prepared: Prepared, num_workers: int | Literal["auto"]) -> None:
        super().__init__()
        self.prepared, self.num_workers = prepared, num_workers
        self.wait_seconds = 0.0
        """The time that training has spent waiting for its batches."""
        self._steps: Iterator[StepBatches] | None = None
        self._next_step = 0

    def setup(self, stage: str) -> None:
        self.prepared.loader.clips.cache.share_among_ranks()

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(self)

    def val_dataloader(self) -> UserList[dict[str, Clips]]:
        return UserList([self.scored("dev")])  # Lightning would take a list for several loaders.

    def test_dataloader(self) -> UserList[dict[str, Clips]]:
        return UserList([self.scored("test")] if self.prepared.test else [])

    def scored(self, split: Literal["dev", "test"]) -> dict[str, Clips]:
        sets = self.prepared.dev if split == "dev" else self.prepared.test
        if not (self.trainer and self.trainer.fast_dev_run):  # type: ignore[attr-defined]
            return sets
        return {
            name: Clips(clips.corpus.select(range(len(clips.corpus))[:_TRIAL_ROWS]), clips.input_format)
            for name, clips in sets.items()
        }

    def epoch(self) -> Iterator[StepBatches]:
        """The rest of this epoch. Workers do not stop at its end, so they are ahead when the next begins."""
        step, length = self.trainer.global_step if self.trainer else 0, self.prepared.steps_per_epoch
        if self._steps is None or step != self._next_step:
            self._steps, self._next_step = self._start(step), step
        whole_epochs = not self.trainer or self.trainer.num_training_batches >= length
        return islice(iter(self._take, None), length - step % length if whole_epochs else None)

    def teardown(self, stage: str) -> None:
        self._steps = None  # This ends the workers.

    def on_exception(self, exception: BaseException) -> None:
        self._steps = None

    def _take(self) -> StepBatches:
        assert self._steps is not None
        before, step = time.monotonic(), next(self._steps)
        self.wait_seconds += time.monotonic() - before
        self._next_step += 1
        return step

    def _start(self, step: int) -> Iterator[StepBatches]:
        loader, streams, trainer = self.prepared.loader, self.prepared.streams, self.trainer
        if not isinstance(trainer, Trainer):
            return _read_ahead(mixed(loader, streams), step)
        loader, device = (
            mixed(loader.for_rank(trainer.global_rank, trainer.world_size), streams),
            trainer.strategy.root_device,
        )
        if not (num_workers := count_workers(self.num_workers, device.type, trainer.num_devices)):
            steps = _read_ahead(loader, step)
            return map(StepBatches.pin_memory, steps) if device.type == "cuda" else steps
        return start_workers(loader, step, num_workers, pin=device.type == "cuda")


class _Epochs:
    """No `DataLoader`, so Lightning does not divide it among the ranks, as the plan has already done."""

    def __init__(self, data: SpeechData) -> None:
        self._data = data

    def __len__(self) -> int:
        return self._data.prepared.steps_per_epoch

    def __iter__(self) -> Iterator[StepBatches]:
        return self._data.epoch()


def _read_ahead(loader: StepLoader, first_step: int) -> Iterator[StepBatches]:
    """Loads several steps in a row. After each step the loader would find the processor's caches cold."""
    at_a_time = min(math.ceil(_SECONDS_AHEAD / loader.plan.batch_seconds), loader.plan.steps_per_epoch)
    for start in count(first_step, at_a_time):
        yield from [loader[step] for step in range(start, start + at_a_time)]
