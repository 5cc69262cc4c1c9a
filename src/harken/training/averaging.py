"""A running average of the weights. It is what gets validated and saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn

from harken.training.callback import StepCallback
from harken.training.module import SpeechModule


class Averaging(StepCallback):
    """The horizon grows with the run, so the average never lags far behind and needs no starting step."""

    def __init__(self, model: nn.Module, share: float) -> None:
        self._model, self._share = model, share
        self._average: dict[str, Tensor] = {}

    @torch.no_grad()
    def after_step(self, trainer: Trainer, module: SpeechModule) -> None:
        if not self._share or module.main_steps_done <= 0:
            return
        weights = self._trained()
        start = self._average or {name: weight.clone() for name, weight in weights.items()}
        self._average = {name: start[name].to(module.device) for name in weights}
        rate = min(1, 1 / (self._share * module.main_steps_done))
        torch._foreach_lerp_(list(self._average.values()), list(weights.values()), rate)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the model holds the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._average = state_dict["average"]

    def _trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def _swap(self) -> None:
        weights = self._trained()
        for name, average in self._average.items():
            held = weights[name].clone()
            weights[name].copy_(average)
            average.copy_(held)
