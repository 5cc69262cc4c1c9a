"""The learning rate as a function of the step, so that there is no scheduler state to restore."""

import math
from typing import Literal

from pydantic import Field, NonNegativeInt

from harken.errors import HarkenError
from harken.spec import Spec

_FALLING_SHARE = 0.4  # Of a trapezoid's steps after the warm-up.


class ScheduleSpec(Spec):
    """A first stage, if there is one, has a short schedule of its own. The rest describes the main stage."""

    first_stage_share: float = Field(0.0, ge=0, lt=1)
    first_stage_steps: NonNegativeInt | None = None
    """When set, it takes the place of `first_stage_share`."""
    warmup_share: float = Field(0.1, ge=0, lt=1)
    warmup_steps: NonNegativeInt | None = None
    """When set, it takes the place of `warmup_share`."""
    mask_in_warmup: bool = False
    """Whether SpecAugment acts in the warm-up too. Masks delay the moment when CTC first finds alignments."""
    decay: Literal["linear", "cosine", "inverse_sqrt", "trapezoid"] = "linear"
    """`trapezoid` holds the peak for most of the run, and then falls as `linear` does."""
    labelled_share: float = Field(0.25, ge=0, lt=1)
    """The share of the main stage that passes before the model trains on its own labels."""

    @property
    def has_first_stage(self) -> bool:
        return bool(self.first_stage_share if self.first_stage_steps is None else self.first_stage_steps)

    def self_trains(self, step: int, max_steps: int) -> bool:
        first_stage = self.first_stage(max_steps)
        return step >= first_stage + self.labelled_share * (max_steps - first_stage)

    def first_stage(self, max_steps: int) -> int:
        if self.first_stage_steps is None:
            return int(self.first_stage_share * max_steps)
        if self.first_stage_steps >= max_steps:
            raise HarkenError(
                f"schedule.first_stage_steps={self.first_stage_steps} leaves none of the run's {max_steps} "
                "steps for the main stage. Lower it, or raise trainer.max_steps."
            )
        return self.first_stage_steps

    def warmup(self, max_steps: int) -> int:
        steps = max_steps - self.first_stage(max_steps)
        if self.warmup_steps is None:
            return round(self.warmup_share * steps)
        if self.warmup_steps > steps:
            span = "the main stage of the run" if steps < max_steps else "the run"
            raise HarkenError(
                f"schedule.warmup_steps={self.warmup_steps} is longer than {span}, which has {steps} "
                "steps, so the learning rate would never peak. Lower it, or raise trainer.max_steps."
            )
        return self.warmup_steps

    def masks(self, step: int, max_steps: int) -> bool:
        return self.mask_in_warmup or step >= self.first_stage(max_steps) + self.warmup(max_steps)

    def factor(self, step: int, max_steps: int) -> float:
        """The share of the peak rate for a step counted from 0. No step of the run gets 0."""
        first, warmup = self.first_stage(max_steps), self.warmup(max_steps)
        if step < first:
            return ScheduleSpec().factor(step, first)
        step, steps = step - first, max_steps - first
        if step < warmup:
            return (step + 1) / warmup
        if self.decay == "inverse_sqrt":
            return math.sqrt(max(warmup, 1) / (step + 1))
        done = (step - warmup) / (steps - warmup)
        if self.decay == "trapezoid":
            return min(1, (1 - done) / _FALLING_SHARE)
        return 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
