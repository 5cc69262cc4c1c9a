"""The learning rate as a function of the step, so that there is no scheduler state to restore."""

import math
from typing import Literal

from pydantic import Field, NonNegativeInt

from harken.errors import HarkenError
from harken.spec import Spec


class ScheduleSpec(Spec):
    warmup_share: float = Field(0.1, ge=0, lt=1)
    warmup_steps: NonNegativeInt | None = None
    """When set, it takes the place of `warmup_share`."""
    mask_in_warmup: bool = False
    """Whether SpecAugment acts in the warm-up too. Masks delay the moment when CTC first finds alignments."""
    decay: Literal["linear", "cosine", "inverse_sqrt"] = "linear"

    def warmup(self, max_steps: int) -> int:
        if self.warmup_steps is None:
            return round(self.warmup_share * max_steps)
        if self.warmup_steps > max_steps:
            raise HarkenError(
                f"schedule.warmup_steps={self.warmup_steps} is longer than the run, which has {max_steps} "
                "steps, so the learning rate would never peak. Lower it, or raise trainer.max_steps."
            )
        return self.warmup_steps

    def factor(self, step: int, max_steps: int) -> float:
        """The share of the peak rate for a step counted from 0. No step of the run gets 0."""
        warmup = self.warmup(max_steps)
        if step < warmup:
            return (step + 1) / warmup
        if self.decay == "inverse_sqrt":
            return math.sqrt(max(warmup, 1) / (step + 1))
        done = (step - warmup) / (max_steps - warmup)
        return 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
