"""Watches a run for what goes wrong in it, and says what to try."""

import logging
import statistics
from collections import Counter, deque
from typing import Any

from lightning import Callback, Trainer

from harken import ranks
from harken.data.loading.steps import StepBatches
from harken.data.screening import LeftOut, describe_losses
from harken.errors import HarkenError
from harken.training.module import SpeechModule, StepReport
from harken.training.runs.folder import RunFolder

log = logging.getLogger(__name__)


MOST_SKIPS_IN_A_ROW = 25  # fp16 skips up to 16 steps at the start, while it finds its loss scale.
WINDOW = 50
PATIENCE = 200
"""Steps after the warm-up. CTC always begins by predicting blanks."""
_ALL_BLANK = 0.998
_FEW_LABELS = 0.1
_RISE, _LEAST_RISE = 1.5, 0.5


class Watchdog(Callback):
    """Records what goes wrong in a step, and stops a run in which it keeps going wrong."""

    def __init__(self, folder: RunFolder | None = None) -> None:
        self._folder = folder
        self._unreadable: dict[tuple[str, int, str | None], LeftOut] = {}
        self._skips_in_a_row = 0
        self.skipped_steps = 0

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if module.report.num_unreadable:
            self._record_unreadable(batch, module)
        if module.report.skipped:
            self._record_skip(batch, module.steps_done)
        else:
            self._skips_in_a_row = 0

    def state_dict(self) -> dict[str, Any]:
        return {"skipped_steps": self.skipped_steps, "skips_in_a_row": self._skips_in_a_row}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped_steps, self._skips_in_a_row = state_dict["skipped_steps"], state_dict["skips_in_a_row"]

    def _record_unreadable(self, batches: StepBatches, module: SpeechModule) -> None:
        for problem in ranks.gather(batches.unreadable):
            if (key := (problem.file, problem.line, problem.id)) not in self._unreadable:
                self._unreadable[key] = LeftOut(problem)
                log.warning(f"Skipping an utterance that can no longer be read. {problem}")
                if self._folder and module.trainer.is_global_zero:
                    self._folder.list_left_out([self._unreadable[key]], append=True)
        # Each stream has a manifest of its own, and its own share to lose.
        streams = (stream.loader.clips.corpus for stream in module.prepared.streams)
        sizes = {corpus[0].file: len(corpus) for corpus in streams} | {"": len(module.prepared.num_tokens)}
        lost = Counter(file if file in sizes else "" for file, *_ in self._unreadable)
        if any(count > module.experiment.data.max_lost_share * sizes[file] for file, count in lost.items()):
            raise HarkenError(
                f"More than data.max_lost_share of the training data has become unreadable:\n"
                f"{describe_losses(list(self._unreadable.values()))}\n"
                "Restore it and run the same command again to resume."
            )

    def _record_skip(self, batches: StepBatches, step: int) -> None:
        self.skipped_steps += 1
        self._skips_in_a_row += 1
        ids = ranks.gather(batches.ids)
        cause = "its loss or gradient is not finite" if ids else "none of its audio can be read"
        log.warning(f"Step {step} is skipped: {cause}. train.log lists its utterances.")
        log.debug(f"The utterances of step {step}: {', '.join(ids)}")
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise HarkenError(
                f"{self._skips_in_a_row} steps in a row were skipped, up to step {step}, so the run has "
                "diverged. Start one with a lower optimizer.lr, or with trainer.precision=32."
            )


class Health(Callback):
    """Tells a slow start from a dead run."""

    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}
        """Each is given once."""
        self._recent: deque[StepReport] = deque(maxlen=WINDOW)
        self._lowest_loss = float("inf")

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if module.main_steps_done <= 0 or module.report.skipped:
            return
        schedule, steps = module.experiment.schedule, (module.steps_done - 2, module.steps_done - 1)
        if len({schedule.masks(step, module.max_steps) for step in steps}) > 1:  # Masks raise the loss.
            self._recent.clear()
            self._lowest_loss = float("inf")
        self._recent.append(module.report)
        if len(self._recent) < WINDOW:
            return
        experiment, step = module.experiment, module.steps_done
        lr = f"optimizer.lr={experiment.optimizer.lr:g}"
        loss = statistics.median(report.loss for report in self._recent)
        self._lowest_loss = min(self._lowest_loss, loss)
        if loss > max(_RISE * self._lowest_loss, self._lowest_loss + _LEAST_RISE):
            self._warn(
                "diverging",
                f"The run seems to be diverging: by step {step:,} the loss has risen from "
                f"{self._lowest_loss:.2f} to {loss:.2f}. The likely cause is too high an {lr}, or too short "
                "a warm-up.",
            )
        shares = [report.self_labelled_share for report in self._recent]
        if all(share is not None and share < _FEW_LABELS for share in shares):
            self._warn(
                "few_labels",
                f"At step {step:,} the model is sure of almost none of its labels for data.unlabelled, so it "
                "learns little from that audio. Lower data.min_confidence, raise schedule.labelled_share, or "
                "set teacher=MODEL.",
            )
        blank_share = statistics.fmean(report.blank_share or 0.0 for report in self._recent)
        if (
            blank_share >= _ALL_BLANK
            and module.main_steps_done >= experiment.schedule.warmup(module.max_steps) + PATIENCE
        ):
            self._warn(
                "stuck",
                f"At step {step:,} the model still predicts nothing but blanks. The likely causes are texts "
                f"that do not belong to their audio, an {lr} far too high or too low, or long clips with no "
                "short ones to learn alignments from. Try debug=overfit: if that fits its ten clips, suspect "
                "the data.",
            )

    def state_dict(self) -> dict[str, Any]:
        return {"warnings": self.warnings, "lowest_loss": self._lowest_loss}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.warnings, self._lowest_loss = state_dict["warnings"], state_dict["lowest_loss"]

    def _warn(self, name: str, message: str) -> None:
        if name not in self.warnings:
            self.warnings[name] = message
            log.warning(message)
