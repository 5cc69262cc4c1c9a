"""Tells of a run: what it trains, a bar in a terminal or a notebook, lines in the log, and `metrics.csv`."""

import csv
import logging
import time
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from harken.config.experiment import Experiment
from harken.console import draws_bars, progress_bar
from harken.files import naming, replacing
from harken.inference.model_folder import SavedModel
from harken.nn.weights import is_adapter, origin
from harken.training.callbacks.checkpoints import Checkpoints
from harken.training.callbacks.metrics import Metrics
from harken.training.callbacks.validation import StepCallback
from harken.training.evaluation import Evaluation
from harken.training.hardware import Hardware
from harken.training.module import SpeechModule

log = logging.getLogger(__name__)


_COLUMNS = (
    *("step", "loss", "lr", "grad_norm", "audio_s_per_s", "dev_wer", "dev_cer", "dev_mixed_error_rate"),
    *("blank_share", "skipped_steps", "data_wait_share", "train_seconds"),
)
_NUM_SAMPLES = 3
_SECONDS_BETWEEN_LINES = 30


class Progress(StepCallback):
    def __init__(
        self, metrics_file: Path, metrics: Metrics, checkpoints: Checkpoints, show_bar: bool
    ) -> None:
        self._file, self._metrics, self._checkpoints = metrics_file, metrics, checkpoints
        self._shows_bar = show_bar and draws_bars()
        self._display = ExitStack()
        self._columns = list(_COLUMNS)
        self._dev = "dev WER -"

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._first_step = module.steps_done
        self._started = self._printed_at = time.monotonic()
        if trainer.is_global_zero:
            self._rewrite_rows(up_to=module.steps_done)
            bar = progress_bar("Training", module.max_steps, self._shows_bar, completed=module.steps_done)
            self._advance = self._display.enter_context(bar)

    def after_step(self, trainer: Trainer, module: SpeechModule, validated: bool) -> None:
        if not trainer.is_global_zero:
            return
        now, step, metrics = time.monotonic(), module.steps_done, dict(self._metrics.latest)
        if validated and module.evaluation:
            total = module.evaluation.total
            metrics |= module.evaluation.metrics("dev")
            name = "WER" if total.mixed_error_rate == total.wer else "mixed error rate"
            self._dev = f"dev {name} {total.mixed_error_rate:.1f}"
            _log_samples(trainer, step, module.evaluation)
        status = f"loss {metrics['loss']:.3f}, {self._dev}, {metrics['audio_s_per_s']:.0f} audio s/s"
        self._advance(1, status)
        if validated or now - self._printed_at >= _SECONDS_BETWEEN_LINES:
            level = logging.DEBUG if self._shows_bar and not validated else logging.INFO
            log.log(level, f"Step {step:,} of {module.max_steps:,}: {self._time_left(module)}, {status}")
            self._printed_at = now
        if not module.main_steps_done:  # The first stage's speed says nothing of the main one's.
            self._started, self._first_step = now, step
        if validated or step % module.experiment.trainer.log_every_steps == 0:
            self._append_row(step, metrics | {"train_seconds": self._checkpoints.train_seconds})

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._display.close()
        if module.steps_done < module.max_steps:
            log.info(f"A callback has ended the run at step {module.steps_done:,} of {module.max_steps:,}.")

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._display.close()

    def _time_left(self, module: SpeechModule) -> str:
        step_seconds = (time.monotonic() - self._started) / (module.steps_done - self._first_step)
        steps, stage = module.max_steps - module.steps_done, ""
        if module.main_steps_done <= 0:
            steps, stage = -module.main_steps_done, " in the first stage"
        return f"{timedelta(seconds=round(step_seconds * steps))} left{stage}"

    def _append_row(self, step: int, metrics: dict[str, float]) -> None:
        if new_columns := [name for name in metrics if name not in self._columns]:
            self._columns += new_columns
            self._rewrite_rows(up_to=step)
        row: dict[str, Any] = {"step": step} | {name: f"{value:.7g}" for name, value in metrics.items()}
        with naming(self._file), self._file.open("a", encoding="utf-8", newline="") as stream:
            csv.DictWriter(stream, self._columns).writerow(row)

    def _rewrite_rows(self, up_to: int) -> None:
        """On a resume, the steps after the checkpoint are about to be taken again."""
        lines = self._file.read_text("utf-8").splitlines(keepends=True) if self._file.exists() else []
        whole = csv.DictReader(line for line in lines if line.endswith("\n"))
        self._columns = list(dict.fromkeys([*self._columns, *(whole.fieldnames or ())]))
        with replacing(self._file) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
            writer = csv.DictWriter(stream, self._columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(row for row in whole if int(row["step"]) <= up_to)


def _log_samples(trainer: Trainer, step: int, evaluation: Evaluation) -> None:
    """The same few dev utterances each time."""
    rows = evaluation.sets[0].transcripts
    samples = rows[:: max(1, len(rows) // _NUM_SAMPLES)][:_NUM_SAMPLES]
    text = "".join(
        f"\n    {row.id}\n      said:  {row.reference}\n      heard: {row.hypothesis}" for row in samples
    )
    log.debug(f"Dev samples at step {step:,}:{text}")
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text("dev_samples", text, step)


def describe_model(experiment: Experiment, saved: SavedModel) -> str:
    encoder = experiment.encoder_from or getattr(experiment.encoder, "source", experiment.encoder.kind)
    shape = f"shaped as {experiment.init_from}" if experiment.init_from else f"size {experiment.size}"
    summary = (
        f"Model: {encoder} with {experiment.model.kind}, {shape}, "
        f"{sum(weight.numel() for weight in saved.model.parameters()):,} parameters, "
        f"{1000 * saved.model.encoder.frame_seconds:.0f} ms frames, {saved.tokenizer.vocab_size:,} tokens."
    )
    return "\n".join([summary, *_describe_weights(saved.model)])


def describe_run(experiment: Experiment, steps_per_epoch: int, hardware: Hardware, folder: Path) -> str:
    summary = (
        f"Run: {experiment.max_steps:,} steps of {experiment.batch.seconds:g} s "
        f"({experiment.max_steps / steps_per_epoch:.3g} epochs) with {experiment.optimizer.kind}, on "
        f"{hardware.launch.world_size} x {hardware.accelerator} in {hardware.precision}, into {folder}."
    )
    if first_stage := experiment.schedule.first_stage(experiment.max_steps):
        summary += f"\nThe first {first_stage:,} steps are the model's first stage, which has no validation."
    return summary


def _describe_weights(model: nn.Module) -> list[str]:
    """A line for each part and state. There are none for a model that is all new and all trained."""
    counts: Counter[tuple[str, str]] = Counter()
    for name, weight in model.named_parameters():
        part = name.partition(".")[0] + (" LoRA" if is_adapter(name) else "")
        source = "new" if origin(weight) == "new" else "loaded"
        counts[part, f"{source}, {'trained' if weight.requires_grad else 'frozen'}"] += weight.numel()
    if {state for _, state in counts} == {"new, trained"}:
        return []
    return [f"  {part:<14}{count:>15,}  {state}" for (part, state), count in sorted(counts.items())]
