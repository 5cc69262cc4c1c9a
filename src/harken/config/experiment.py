"""Every setting of a run, typed, with nothing left as `auto` that could change the result."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from harken.config.schedule import ScheduleSpec
from harken.data.loading.augmentation import AugmentSpec
from harken.data.reading import Texts
from harken.data.spec import DataSpec
from harken.decoding.search import Search
from harken.files import expand_home, require_local
from harken.models.base import AnyEncoder, AnyModel, Architecture
from harken.pretrained.source import pin_sources
from harken.spec import Spec
from harken.text.normalizers import Normalizer
from harken.text.tokenizers import TokenizerSpec


class BatchSpec(Spec):
    seconds: PositiveFloat
    """Audio for each optimizer step, over all devices."""
    device_seconds: PositiveFloat | Literal["auto"] = "auto"
    """The most audio on one device at a time, padding included."""


_Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSpec(Spec):
    kind: Literal["adamw", "muon"]
    lr: PositiveFloat
    """The peak learning rate. Muon's steps are scaled to AdamW's size, so one rate serves both."""
    lr_factors: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Multiplies `lr` for a part of the model, such as `encoder` or `head`, or for all `lora` adapters."""
    weight_decay: NonNegativeFloat = 0.01
    """Biases and norms have none."""
    betas: tuple[_Decay, _Decay] = (0.9, 0.98)
    momentum: _Decay = 0.95
    """Muon's."""
    clip_norm: PositiveFloat | None = 5.0


def _require_target(settings: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(settings.get("_target_"), str):
        raise ValueError("name its class, as in _target_: lightning.pytorch.callbacks.EarlyStopping.")
    return settings


Instance = Annotated[dict[str, Any], AfterValidator(_require_target)]
"""An object for Hydra to build: the import path of its class as `_target_`, beside its arguments."""


def _by_name(instances: Any) -> Any:
    if isinstance(instances, dict) and "_target_" in instances:
        instances = [instances]
    if isinstance(instances, list):
        return {str(position): instance for position, instance in enumerate(instances)}
    return instances or {}


Instances = Annotated[dict[str, Instance | None], BeforeValidator(_by_name)]
"""One, a list, or several by name. A name set to null is left out."""


class LoggerSpec(Spec):
    kind: Literal["tensorboard", "csv", "wandb", "mlflow", "comet"] = "tensorboard"
    options: dict[str, Any] = Field(default_factory=dict)
    """Arguments for Lightning's class."""
    others: Instances = Field(default_factory=dict)
    """Loggers of any class. They may also stand directly under `logger`."""


def _gather_other_loggers(logger: Any) -> Any:
    if not isinstance(logger, dict):
        return {"others": logger} if isinstance(logger, list) else logger
    others = {key: value for key, value in logger.items() if key not in LoggerSpec.model_fields}
    if not any(isinstance(value, dict) and "_target_" in value for value in (others, *others.values())):
        return logger
    return {key: value for key, value in logger.items() if key not in others} | {"others": others}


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
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true", "fsdp", "fsdp2"] = "auto"
    precision: Literal["auto", 32, "32", "32-true", "bf16", "bf16-mixed", 16, "16", "16-mixed"] = "auto"
    timeout_minutes: PositiveFloat = 30.0
    """How long a rank waits for the others."""
    log_every_steps: PositiveInt = 10
    profiler: Literal["simple", "advanced", "pytorch"] | Instance | None = None
    fast_dev_run: bool | NonNegativeInt = False
    """Take one step, or this many, and score a few rows, in a folder apart from the run's."""


class ValidationSpec(Spec):
    every_steps: PositiveInt | None = None
    """Unset, it is a tenth of the main stage, kept between 50 and 2,000 steps."""
    normalizer: Normalizer = Normalizer(name="default")
    """For scoring the dev and test sets."""
    by: Texts = ()
    """Fields for each of whose values the final dev and test scores are also given."""
    search: Search = Search()
    audit_share: NonNegativeFloat = 0.1
    """The most training audio whose labels the run audits, as a share of all that it trains on."""

    def interval(self, max_steps: int) -> int:
        return self.every_steps or min(max(max_steps // 10, 50), 2000)


class CheckpointSpec(Spec):
    every_steps: PositiveInt | None = None
    every_minutes: PositiveFloat | None = 5.0
    keep: int = Field(2, ge=2)
    """At least two, so that there is one to fall back on."""


class AveragingSpec(Spec):
    share: float = Field(0.1, ge=0, le=1)  # 0.3 did worse on AN4 and train-clean-5.
    """The average reaches back over about this share of the steps so far. 0 turns it off."""


class Experiment(Spec):
    recipe: str
    run_dir: Path | None = None
    variant: str | None = None
    """A folder inside `run_dir`. A sweep gives each of its runs one."""
    debug: Literal["overfit"] | None = None
    seed: int = Field(1, ge=0, lt=2**32)
    size: str
    plugins: tuple[str, ...] = ()
    data: DataSpec
    augment: AugmentSpec = AugmentSpec()
    init_from: str | None = None
    teacher: str | None = None
    """The model that labels `data.unlabelled`. With none, the model in training does."""
    keep_vocabulary: bool = False
    """Whether the vocabulary of `init_from` is kept, if it covers the text."""
    encoder_from: str | None = None
    """The saved model whose encoder this run starts with. `encoder=FOLDER` sets it."""
    tokenizer: TokenizerSpec | None = None
    """None for a model that brings its own."""
    encoder: AnyEncoder
    model: AnyModel
    batch: BatchSpec
    optimizer: OptimizerSpec
    schedule: ScheduleSpec = ScheduleSpec()
    averaging: AveragingSpec = AveragingSpec()
    validation: ValidationSpec = ValidationSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    logger: Annotated[LoggerSpec, BeforeValidator(_gather_other_loggers)] = LoggerSpec()
    callbacks: Instances = Field(default_factory=dict)
    trainer: TrainerSpec

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if self.schedule.has_first_stage and not self.model.has_first_stage:
            raise ValueError(
                f"a {self.model.kind} model has no first stage. Set schedule.first_stage_share=0."
            )
        return self

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        if self.teacher and not self.data.unlabelled:
            raise ValueError("the teacher has nothing to label. Set data.unlabelled=PATH.")
        if self.teacher and self.data.weights:
            raise ValueError(
                "data.weights has no entry for a teacher's rows. Label them with `harken transcribe "
                "--format manifest`, and list that manifest in data.train."
            )
        if self.data.unlabelled and not self.teacher:
            if self.data.is_unlabelled:
                raise ValueError("nothing has text to learn from. Set teacher=MODEL, or data.train=PATH.")
            if self.trainer.strategy.startswith("fsdp"):
                raise ValueError("a sharded model cannot label audio. Set teacher=MODEL, or leave out FSDP.")
        return self

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        if self.trainer.strategy.startswith("fsdp"):
            if self.encoder.skips_weights:
                raise ValueError("under FSDP every rank must run the same layers. Set encoder.layerdrop=0.")
            if self.trainer.precision in (16, "16", "16-mixed"):
                raise ValueError("FSDP does not scale fp16 losses. Set trainer.precision=bf16 or 32.")
        return self

    @property
    def skips_weights(self) -> bool:
        return self.encoder.skips_weights or self.model.skips_weights or self.schedule.has_first_stage

    def pinned(self, before: "Experiment | None") -> Self:
        """With its pretrained parts and normalisers at the versions that they have now, or began with."""
        pinned = pin_sources(self, before)
        for name in ("data", "validation") if before else ():
            normalizer = (part := getattr(pinned, name)).normalizer.pinned(getattr(before, name).normalizer)
            pinned = pinned.model_copy(update={name: part.model_copy(update={"normalizer": normalizer})})
        model = pinned.model.suited_to(pinned.encoder).settled(before.model if before else None)
        return pinned.model_copy(update={"model": model})

    def with_length(self, max_steps: int, first_stage: int, warmup: int) -> Self:
        trainer = self.trainer.model_copy(update={"max_steps": max_steps, "max_epochs": None})
        schedule = self.schedule.model_copy(update={"first_stage_steps": first_stage, "warmup_steps": warmup})
        return self.model_copy(update={"trainer": trainer, "schedule": schedule})

    def stretched(self, max_steps: int) -> Self:
        """The same schedule over another number of steps."""
        first_stage, warmup = self.schedule.first_stage(self.max_steps), self.schedule.warmup(self.max_steps)
        new_first_stage = first_stage * max_steps // self.max_steps
        new_warmup = round(warmup / (self.max_steps - first_stage) * (max_steps - new_first_stage))
        return self.with_length(max_steps, new_first_stage, new_warmup)

    @property
    def max_steps(self) -> int:
        assert self.trainer.max_steps, "A length in epochs is not known until `Recipe.fix_length`."
        return self.trainer.max_steps

    @property
    def architecture(self) -> Architecture:
        return Architecture(encoder=self.encoder, model=self.model)

    @property
    def folder(self) -> Path:
        name = f"{self.data.name}-{self.debug}" if self.debug else self.data.name
        folder = expand_home(self.run_dir or Path("runs", self.recipe, name)) / (self.variant or "")
        require_local(folder)
        return folder / "fast_dev_run" if self.trainer.fast_dev_run else folder
