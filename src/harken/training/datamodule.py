"""The one datamodule. Its loader walks the plan, from the step that the module has reached."""

import os
import signal
from typing import Literal, cast

from lightning import LightningDataModule, Trainer
from lightning.pytorch.utilities import suggested_max_num_workers
from torch.utils.data import DataLoader

from harken.data.loading import Share
from harken.training.module import SpeechModule
from harken.training.signals import STOP_SIGNALS


class SpeechData(LightningDataModule):
    def __init__(self, num_workers: int) -> None:
        super().__init__()
        self.num_workers = num_workers

    def train_dataloader(self) -> DataLoader[Share]:
        trainer = cast(Trainer, self.trainer)
        module = cast(SpeechModule, trainer.lightning_module)
        return DataLoader(
            module.loader.for_rank(trainer.global_rank, trainer.world_size),
            sampler=range(module.steps_done, module.max_steps),
            batch_size=None,
            num_workers=self.num_workers,
            pin_memory=module.device.type == "cuda",
            worker_init_fn=_leave_signals_to_the_trainer,
        )


def count_workers(setting: int | Literal["auto"], trainer: Trainer) -> int:
    if setting != "auto":
        return setting
    if trainer.strategy.root_device.type == "cpu":
        return 0  # A worker would take a core from the model.
    return min(8, suggested_max_num_workers(trainer.num_devices))


def _leave_signals_to_the_trainer(_worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach the whole process group, and the step in hand must finish."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    for number in STOP_SIGNALS - {signal.SIGTERM}:  # The loader itself ends its workers with that one.
        signal.signal(number, signal.SIG_IGN)
