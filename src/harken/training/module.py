"""The one Lightning module. It serves every model, and never asks its type."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor

from harken import ranks
from harken.batch import Batch
from harken.config.experiment import Experiment
from harken.console import draws_bars
from harken.data.loading.clips import Clips
from harken.data.loading.steps import StepBatches
from harken.errors import HarkenError
from harken.files import expand_home
from harken.inference.model_folder import find_model_folder
from harken.models import Model
from harken.nn.migration import upgrade_checkpoint
from harken.nn.weights import fingerprint, frozen_state, load_exactly, store_frozen_in_bf16, trained_state
from harken.sequences import to_device
from harken.training.distributed.batch_norm import RunningStatistics
from harken.training.distributed.dtensors import local, total_norm, whole
from harken.training.evaluation import Evaluation
from harken.training.hardware import explaining_memory
from harken.training.optim.averaging import WeightAverage
from harken.training.optim.optimizers import build_optimizer
from harken.training.preparation import Prepared
from harken.training.runs.checkpoints import FORMAT_VERSION
from harken.training.self_training import self_labelled
from harken.training.streams import MixedStep

_AVERAGE = "Averaging"  # Its key among the callbacks of a checkpoint.
_EPOCHS_FOR_CACHE = 1.5  # Few clips return in a shorter run, and filling the cache slows a CPU on short ones.


@dataclass(frozen=True)
class StepReport:
    """One optimizer step, over all ranks."""

    loss: float
    """For each token."""
    audio_seconds: float
    num_unreadable: int
    grad_norm: float
    lr: float
    blank_share: float | None
    parts: dict[str, float]
    """This rank's terms of `loss`, by name."""
    self_labelled_share: float | None = None
    """Of the unlabelled clips that the model was to label, those with a confident text."""

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm) and self.audio_seconds)


class SpeechModule(LightningModule):
    """A Lightning batch is a rank's whole part of an optimizer step, however many device batches that takes.

    So accumulation needs no fixed factor, and every hook sees a step boundary.
    """

    report: StepReport
    """That of the last step."""
    evaluation: Evaluation | None = None
    """That of the last validation or test. A run on nothing but a teacher's labels has no dev set."""

    def __init__(self, experiment: Experiment, prepared: Prepared) -> None:
        super().__init__()
        self.model, self.experiment, self.prepared = prepared.saved.model, experiment, prepared
        self.automatic_optimization = False
        self.callbacks: list[Callback] = []
        self._average = WeightAverage(experiment.averaging.share)
        # Stands in for the token count until that is known, which keeps fp16 gradients in range.
        self._loss_divisor = experiment.batch.seconds
        if (
            self.model.frame_cache
            and self.max_steps < _EPOCHS_FOR_CACHE * prepared.loader.plan.steps_per_epoch
        ):
            self.model.frame_cache.free_bytes = 0

    @property
    def steps_done(self) -> int:
        return self.global_step

    @property
    def max_steps(self) -> int:
        return self.experiment.max_steps

    @property
    def first_stage_steps(self) -> int:
        return self.experiment.schedule.first_stage(self.max_steps)

    @property
    def main_steps_done(self) -> int:
        """Counted from the end of the first stage, and so not positive within it."""
        return self.steps_done - self.first_stage_steps

    @property
    def is_sharded(self) -> bool:
        return self.model is not self.prepared.saved.model

    def unshard(self) -> None:
        self.model = self.prepared.saved.model

    @contextmanager
    def gathered(self) -> Iterator[Model]:
        """The whole model, on the device. All ranks must enter together."""
        model = self._gather()
        if self.is_sharded:
            model.to(self.device)
        yield model
        if self.is_sharded:
            model.cpu()

    @contextmanager
    def averaged(self) -> Iterator[Model]:
        """The same, with the running average of the weights, which is what gets scored and saved."""
        with self._average.applied(self.model), self.gathered() as model:
            yield model

    def evaluate(self, sets: Mapping[str, Clips], is_validating: bool = False) -> Evaluation:
        saved, batch_seconds = self.prepared.saved, self.prepared.loader.device_seconds
        show_bar = not (draws_bars() and is_validating)  # The run has a bar of its own.
        with self._full_precision():
            return Evaluation.of(saved, sets, self.experiment.validation, batch_seconds, show_bar)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the averaged weights as a model folder, which `harken.load` opens. All ranks call it."""
        path = expand_home(folder).absolute()
        if path.exists() and not (
            path.is_dir() and (find_model_folder(path) == path or not any(path.iterdir()))
        ):
            raise HarkenError(f"{folder} exists, and is no model folder. Name a new or empty one.")
        with self.averaged():
            if self.global_rank == 0:
                self.prepared.saved.save(path)

    def configure_callbacks(self) -> list[Callback]:
        return self.callbacks

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.experiment.optimizer, self.model)

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        if self.trainer.precision == "bf16-mixed":
            store_frozen_in_bf16(self.model)
        self.experiment = self.experiment.stretched(self._trainers_length() or self.max_steps)
        # A logger's or a callback's arguments may hold a key or a password.
        self.save_hyperparameters(self.experiment.model_dump(mode="json", exclude={"logger", "callbacks"}))

    def on_train_start(self) -> None:
        self.model.train()
        # Walking a large model at every step would keep a GPU waiting.
        self._weights, self._statistics = list(self.model.parameters()), RunningStatistics(self.model)
        self._average = WeightAverage(self.experiment.averaging.share, self._average.values)

    def training_step(self, step: StepBatches, index: int) -> Tensor:
        masks = self.experiment.schedule.masks(self.steps_done, self.max_steps) and not self.experiment.debug
        self.model.in_first_stage = self.steps_done < self.first_stage_steps
        sums, count = torch.zeros(3, device=self.device), 0  # The loss, blank frames and all frames.
        self._parts: dict[str, Tensor] = {}
        own_labels, offered = self._self_labelled(step)
        batches, statistics = self._weighted_batches(step), self._statistics
        batches += [(batch, 1.0) for batch in own_labels]
        num_samples = sum(int(batch.inputs.lengths.sum()) for batch in own_labels)
        seconds = step.seconds + num_samples / self.model.encoder.sample_rate
        for position, (batch, weight) in enumerate(batches, 1):
            with (
                self._gradient_sync(position == len(batches)),
                nullcontext() if weight else statistics.untouched(),
                explaining_memory(batch.ids, self.prepared.loader.device_seconds),
            ):
                self._seed_dropout(batch)
                loss = self.model(batch if masks else batch.without_seeds())
                with self._full_precision():
                    self.manual_backward(loss.sum * (weight / self._loss_divisor))
            if weight:
                count += loss.count
                sums[0] += loss.sum.detach()
                if loss.blanks is not None:
                    sums[1:] += loss.blanks
                self._parts |= {name: part + self._parts.get(name, 0) for name, part in loss.parts.items()}
        kept = sum(len(batch.ids) for batch in own_labels)
        counts = to_device(torch.tensor([count, seconds, len(step.unreadable), kept, offered]), self.device)
        self._totals = ranks.total(torch.cat([sums, counts]))
        optimizer: Any = self.optimizers()
        with self._full_precision():
            optimizer.step()
        optimizer.zero_grad()
        statistics.settle(self.report.skipped, self.trainer.world_size)
        self._average.update(self.model, self.main_steps_done)
        if self.steps_done >= self.max_steps and self._trainers_length() is None:
            self.trainer.should_stop = True
        loss_per_token = torch.tensor(self.report.loss)
        self.log("loss", loss_per_token, prog_bar=True, logger=False, batch_size=1)  # `Metrics` sends means.
        return loss_per_token

    def validation_step(self, sets: Mapping[str, Clips], index: int) -> None:
        if not self.trainer.sanity_checking:  # The preflight has decoded the hardest batch.
            self._score(sets, "dev")

    def test_step(self, sets: Mapping[str, Clips], index: int) -> None:
        self._score(sets, "test")

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Turn the gradients' mean over ranks into a mean over tokens, then clip them or drop them."""
        spec = self.experiment.optimizer
        lr = spec.lr * self.experiment.schedule.factor(self.steps_done, self.max_steps)
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        grads = [weight.grad for weight in self._weights if weight.grad is not None]
        norm = total_norm(grads)
        totals = torch.cat([self._totals, torch.stack([norm, *self._parts.values()])]).tolist()
        loss_sum, blanks, frames, count, seconds, num_unreadable, kept, offered, raw_norm, *parts = totals
        count = max(count, 1)  # A step may hold nothing but empty transcripts.
        scale = self._loss_divisor * self.trainer.world_size / count
        self.report = StepReport(
            loss_sum / count,
            seconds,
            round(num_unreadable),
            raw_norm * scale,
            lr,
            blanks / frames if frames else None,
            {name: part / count for name, part in zip(self._parts, parts, strict=True)},
            kept / offered if offered else None,
        )
        if self.report.skipped:  # Every rank has the same totals and gradients, so all skip together.
            optimizer.zero_grad()
            return
        if spec.clip_norm is not None and self.report.grad_norm > spec.clip_norm:
            scale *= spec.clip_norm / self.report.grad_norm
        # Given a float, a CPU would wrap it in a new tensor for every gradient. All of them are fp32.
        torch._foreach_mul_(list(map(local, grads)), self._totals.new_full((), scale))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint.setdefault("callbacks", {})[_AVERAGE] = {"average": self._average.values}
        checkpoint["state_dict"] = trained_state(self._gather())
        checkpoint["frozen_fingerprint"] = fingerprint(frozen_state(self.prepared.saved.model))
        if self.is_sharded:
            for key in ("optimizer_states", "callbacks"):
                checkpoint[key] = apply_to_collection(
                    checkpoint[key], DTensor, lambda part: whole(part).cpu()
                )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_checkpoint(checkpoint, self.model)
        remedy = "Restore the model that the run began with, or choose another run_dir."
        if checkpoint["frozen_fingerprint"] != fingerprint(frozen_state(self.model)):
            raise HarkenError(f"The frozen weights are not those that this run was trained with. {remedy}")
        try:
            load_exactly(self.model, checkpoint["state_dict"], trained_state(self.model))
        except ValueError as error:
            raise HarkenError(f"The checkpoint does not fit the model: {error}. {remedy}") from None
        checkpoint["state_dict"] = self.state_dict()  # Lightning goes on to load it, and wants every weight.
        average = checkpoint["callbacks"].pop(_AVERAGE)["average"]
        self._average = WeightAverage(self.experiment.averaging.share, average)
        if "loops" not in checkpoint:
            self._seek(checkpoint["global_step"])

    def _seek(self, step: int) -> None:
        """Set the counters behind `global_step`, `current_epoch` and the loggers' step."""
        loop: Any = self.trainer.fit_loop
        epoch = step // self.prepared.steps_per_epoch
        loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
        loop.epoch_loop._batches_that_stepped = step
        loop.epoch_progress.current.processed = loop.epoch_progress.current.completed = epoch

    def _trainers_length(self) -> int | None:
        """In steps. With no limit of its own, a Trainer takes 1,000 epochs, which is no one's choice."""
        trainer, limits = self.trainer, [self.trainer.max_steps]
        if trainer.max_epochs not in (None, 1000):
            batches, most = self.prepared.steps_per_epoch, trainer.limit_train_batches
            batches = min(batches, most) if isinstance(most, int) else int(batches * most)
            limits.append(batches * (trainer.max_epochs or 0))
        return min((limit for limit in limits if limit > 0), default=None)

    def _score(self, sets: Mapping[str, Clips], split: str) -> None:
        if not sets:
            return
        with self.averaged():
            self.evaluation = self.evaluate(sets, is_validating=split == "dev")
        metrics = self.evaluation.metrics(split)
        self.log(f"{split}_wer", metrics.pop(f"{split}_wer"), prog_bar=True, batch_size=1, sync_dist=True)
        self.log_dict(metrics | {"step": float(self.steps_done)}, batch_size=1, sync_dist=True)

    @torch.no_grad()
    def _gather(self) -> Model:
        if self.is_sharded:
            targets = trained_state(self.prepared.saved.model)
            for name, value in trained_state(self.model).items():
                targets[name].copy_(whole(value))
        return self.prepared.saved.model

    def _self_labelled(self, step: StepBatches) -> tuple[list[Batch], int]:
        """The confident rows, and the number that were labelled.

        The averaged weights label them, since a model soon collapses on the labels of its latest ones.
        """
        batches = step.unlabelled if isinstance(step, MixedStep) else []
        if not (batches and self.experiment.schedule.self_trains(self.steps_done, self.max_steps)):
            return [], 0
        with self._full_precision(), self._average.applied(self.model.eval()):
            found = [self_labelled(self.model, each, self.experiment.data.min_confidence) for each in batches]
        torch.clear_autocast_cache()  # It may hold casts of the averaged weights.
        self.model.train()
        return [batch for batch in found if batch], sum(len(batch.ids) for batch in batches)

    def _weighted_batches(self, step: StepBatches) -> list[tuple[Batch, float]]:
        """Sharded ranks gather weights for each batch, so all must run the same number."""
        num_extra = ranks.highest(len(step.batches))[0] - len(step.batches) if self.is_sharded else 0
        extra = [(self.prepared.loader.stand_in().to(self.device), 0.0) for _ in range(num_extra)]
        return [*((batch, step.weight) for batch in step.batches), *extra]

    def _seed_dropout(self, batch: Batch) -> None:
        entropy = [self.experiment.seed, self.steps_done, *(batch.seeds or ())]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` visits every backend, which is slow.
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _gradient_sync(self, wanted: bool) -> Any:
        strategy = self.trainer.strategy
        return (
            strategy.block_backward_sync()
            if isinstance(strategy, ParallelStrategy) and not wanted
            else nullcontext()
        )

    def _full_precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, enabled=False)
