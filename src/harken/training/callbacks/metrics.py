"""Sends the training metrics to every logger, each as its mean since it was last sent."""

import statistics
import time
from collections import Counter
from typing import Any

from lightning import Callback, Trainer

from harken import ranks
from harken.training.datamodule import SpeechData
from harken.training.module import SpeechModule, StepReport


class Metrics(Callback):
    """`self.log` alone would send the last step's values, and the loss of one step is mostly noise."""

    def __init__(self, data: SpeechData) -> None:
        self._data = data
        self._recent: list[StepReport] = []
        self.latest: dict[str, float] = {}
        """The means up to the step just taken."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._begin()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self._recent.append(module.report)
        self.latest = self._means()
        if trainer.log_every_n_steps and module.steps_done % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self._send(module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self._recent:
            self._send(module)

    def _begin(self) -> None:
        self._recent, self._since, self._waited = [], time.monotonic(), self._data.wait_seconds

    def _taken(self) -> list[StepReport]:
        return [report for report in self._recent if not report.skipped] or self._recent

    def _means(self) -> dict[str, float]:
        taken, seconds = self._taken(), time.monotonic() - self._since
        shares = {
            name: statistics.fmean(values)
            for name in ("blank_share", "self_labelled_share")
            if (values := [value for report in taken if (value := getattr(report, name)) is not None])
        }
        return shares | {
            "skipped_steps": sum(report.skipped for report in self._recent),
            "loss": statistics.fmean(report.loss for report in taken),
            "lr": self._recent[-1].lr,
            "grad_norm": statistics.fmean(report.grad_norm for report in taken),
            "audio_s_per_s": sum(report.audio_seconds for report in self._recent) / seconds,
            "data_wait_share": (self._data.wait_seconds - self._waited) / seconds,
        }

    def _send(self, module: SpeechModule) -> None:
        taken, parts = self._taken(), Counter[str]()
        for of_a_rank in ranks.gather([report.parts for report in taken]):
            parts.update(of_a_rank)
        self.latest |= {f"loss/{name}": total / len(taken) for name, total in parts.items()}
        for logger in module.trainer.loggers:
            logger.log_metrics(dict(self.latest), module.steps_done)
        self._begin()
