"""The one Lightning module. It serves every model, and never asks its type."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.strategies import ParallelStrategy

from harken.batch import Batch
from harken.data.loading import Share
from harken.errors import HarkenError
from harken.models import Model
from harken.nn.weights import fingerprint, frozen_state, load_exactly, trained_state
from harken.training.experiment import Experiment


@dataclass(frozen=True)
class StepReport:
    """One optimizer step, over all ranks."""

    loss: float
    """For each token."""
    audio_seconds: float
    num_unreadable: int
    grad_norm: float
    lr: float

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm) and self.audio_seconds)


class SpeechModule(LightningModule):
    """A Lightning batch is a rank's whole share of an optimizer step, however many device batches that takes.

    So accumulation needs no fixed factor, and every hook sees a step boundary.
    """

    report: StepReport

    def __init__(self, model: Model, experiment: Experiment, max_steps: int) -> None:
        super().__init__()
        self.model, self.experiment, self.max_steps = model, experiment, max_steps
        self.automatic_optimization = False
        self.steps_done = 0
        self.first_stage_steps = experiment.schedule.first_stage(max_steps)
        self.callbacks: list[Callback] = []
        # Stands in for the token count until that is known, which keeps fp16 gradients in range.
        self._loss_divisor = experiment.batch.seconds

    @property
    def main_steps_done(self) -> int:
        """Counted from the end of the first stage, and so not positive within it."""
        return self.steps_done - self.first_stage_steps

    def configure_callbacks(self) -> list[Callback]:
        return self.callbacks

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.experiment.optimizer.build(self.model)

    def on_train_start(self) -> None:
        self.model.train()

    def training_step(self, share: Share, _index: int) -> None:
        masks = self.experiment.schedule.masks(self.steps_done, self.max_steps)
        self.model.in_first_stage = self.steps_done < self.first_stage_steps
        loss_sum, count = torch.zeros((), device=self.device), 0
        for batch in share.batches:
            with (
                self._gradient_sync(batch is share.batches[-1]),
                explaining_memory(batch.ids, self.experiment),
            ):
                self._seed_dropout(batch)
                loss = self.model(batch if masks else batch.without_seeds())
                with self._full_precision():
                    self.manual_backward(loss.sum * (share.weight / self._loss_divisor))
            loss_sum += share.weight * loss.sum.detach()
            count += loss.count
        counts = torch.tensor([count, share.seconds, len(share.unreadable)], device=self.device)
        self._totals = self.trainer.strategy.reduce(torch.cat([loss_sum[None], counts]), reduce_op="sum")
        optimizer: Any = self.optimizers()
        with self._full_precision():
            optimizer.step()
        optimizer.zero_grad()
        self.steps_done += 1

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Turn the gradients' mean over ranks into a mean over tokens, then clip them or drop them."""
        spec = self.experiment.optimizer
        lr = spec.lr * self.experiment.schedule.factor(self.steps_done, self.max_steps)
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        grads = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(grads)
        loss_sum, count, seconds, num_unreadable, raw_norm = torch.cat([self._totals, norm[None]]).tolist()
        count = max(count, 1)  # A step may hold nothing but empty transcripts.
        scale = self._loss_divisor * self.trainer.world_size / count
        self.report = StepReport(loss_sum / count, seconds, round(num_unreadable), raw_norm * scale, lr)
        if self.report.skipped:  # Every rank has the same totals and gradients, so all skip together.
            optimizer.zero_grad()
            return
        if spec.clip_norm is not None and self.report.grad_norm > spec.clip_norm:
            scale *= spec.clip_norm / self.report.grad_norm
        torch._foreach_mul_(grads, scale)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The plan is a function of the step, so the step is the whole position. Lightning's counters go.
        del checkpoint["loops"]
        checkpoint["global_step"] = self.steps_done
        checkpoint["state_dict"] = trained_state(self)
        checkpoint["frozen_fingerprint"] = fingerprint(frozen_state(self))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.steps_done = checkpoint["global_step"]
        remedy = "Restore the model that the run began with, or choose another run_dir."
        if checkpoint["frozen_fingerprint"] != fingerprint(frozen_state(self)):
            raise HarkenError(f"The frozen weights are not those that this run was trained with. {remedy}")
        try:
            load_exactly(self, checkpoint["state_dict"], trained_state(self))
        except ValueError as error:
            raise HarkenError(f"The checkpoint does not fit the model: {error}. {remedy}") from None
        checkpoint["state_dict"] = self.state_dict()  # Lightning goes on to load it, and wants every weight.

    def _seed_dropout(self, batch: Batch) -> None:
        entropy = [self.experiment.seed, self.steps_done, *(batch.seeds or ())]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _gradient_sync(self, wanted: bool) -> Any:
        strategy = self.trainer.strategy
        return (
            strategy.block_backward_sync()
            if isinstance(strategy, ParallelStrategy) and not wanted
            else nullcontext()
        )

    def _full_precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, enabled=False)


@contextmanager
def explaining_memory(ids: Sequence[str], experiment: Experiment) -> Iterator[None]:
    """Turn running out of memory into a message that names the setting to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(
            error
        ):
            raise
        if len(ids) > 1:
            raise HarkenError(
                f"Out of memory on a batch of {len(ids)} clips. Lower batch.device_seconds, now "
                f"{experiment.batch.device_seconds:g}; that does not change the experiment."
            ) from None
        raise HarkenError(
            f"Out of memory on the single clip '{ids[0]}', so a lower batch.device_seconds cannot help. "
            "Split the clip, set data.max_seconds below its duration, or choose a smaller size."
        ) from None
