"""Every setting of a run, typed, with nothing left as `auto` that could change the result."""

import math
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from harken.data.augmentation import AugmentSpec
from harken.data.spec import DataSpec
from harken.models.architecture import AnyEncoder, AnyModel, Architecture
from harken.spec import Spec
from harken.text.normalizers import Normalizer
from harken.text.tokenizers import TokenizerSpec
from harken.training.optimizer import OptimizerSpec
from harken.training.schedule import ScheduleSpec


class BatchSpec(Spec):
    seconds: PositiveFloat
    """Audio for each optimizer step, over all devices."""
    device_seconds: PositiveFloat = 200.0
    """The most audio on one device at a time, padding included."""


class RunLength(Spec):
    max_steps: PositiveInt | None = None
    max_epochs: PositiveFloat | None = None

    def steps(self, steps_per_epoch: int) -> int:
        """The lower of the two limits."""
        by_epochs = self.max_epochs and math.ceil(self.max_epochs * steps_per_epoch)
        return int(min(filter(None, (self.max_steps, by_epochs))))


class TrainerSpec(RunLength):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: PositiveInt | tuple[NonNegativeInt, ...] | Literal["auto", -1] = "auto"
    num_nodes: PositiveInt = 1
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"] = "auto"
    precision: Literal["auto", 32, "32", "32-true", "bf16", "bf16-mixed", 16, "16", "16-mixed"] = "auto"
    log_every_steps: PositiveInt = 10


class ValidationSpec(Spec):
    every_steps: PositiveInt | None = None
    """Unset, it is a tenth of the run, kept between 50 and 2,000 steps."""
    normalizer: Normalizer = Normalizer(name="default")
    """For scoring the dev and test sets."""

    def interval(self, max_steps: int) -> int:
        return self.every_steps or min(max(max_steps // 10, 50), 2000)


class CheckpointSpec(Spec):
    every_steps: PositiveInt | None = None
    every_minutes: PositiveFloat | None = 5.0
    keep: int = Field(2, ge=2)
    """At least two, so that there is one to fall back on."""


class AveragingSpec(Spec):
    share: float = Field(0.1, ge=0, le=1)
    """The average reaches back over about this share of the steps so far. 0 turns it off."""


class Experiment(Spec):
    recipe: str
    run_dir: Path | None = None
    seed: int = Field(1, ge=0, lt=2**32)
    size: str
    plugins: tuple[str, ...] = ()
    data: DataSpec
    augment: AugmentSpec = AugmentSpec()
    tokenizer: TokenizerSpec
    encoder: AnyEncoder
    model: AnyModel
    batch: BatchSpec
    optimizer: OptimizerSpec
    schedule: ScheduleSpec = ScheduleSpec()
    averaging: AveragingSpec = AveragingSpec()
    validation: ValidationSpec = ValidationSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    trainer: TrainerSpec

    @property
    def architecture(self) -> Architecture:
        return Architecture(encoder=self.encoder, model=self.model)

    @property
    def folder(self) -> Path:
        return (self.run_dir or Path("runs", self.recipe, self.data.name)).expanduser()
