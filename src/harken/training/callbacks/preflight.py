"""Before step 1, tries in seconds what would otherwise fail hours in. It leaves the run's state alone."""

import gc
import logging
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer

from harken import ranks
from harken.batch import Batch
from harken.console import progress_bar
from harken.data.loading.plan import Draws
from harken.data.loading.steps import StepLoader
from harken.encoders.acceleration import accelerate, candidates
from harken.errors import HarkenError
from harken.inference.evaluation import read_or_empty
from harken.inference.model_folder import SavedModel, describe
from harken.inference.recognizer import Recognizer
from harken.nn.weights import borrowed_state, decoding_precision, own_state
from harken.scoring import Transcript, score
from harken.testing import check_encoder
from harken.training.distributed.dtensors import local
from harken.training.hardware import BatchTooLarge, explaining_memory
from harken.training.module import SpeechModule

log = logging.getLogger(__name__)

_STATE_COPIES = 4  # The gradient that accumulates, the optimizer's two moments, and the average.
_SHRINK = 0.7
_HEADROOM = 0.85  # For fragmentation, over many batches of other shapes.


class Preflight(Callback):
    def __init__(self, folder: Path | None = None) -> None:
        """Saving is tried in `folder`, or else in the system's temporary one."""
        self._folder = folder

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        started = time.monotonic()
        if self._folder and len({folder.name for folder in ranks.gather([self._folder.resolve()])}) > 1:
            raise HarkenError(
                "The processes have different run folders. Give a run_dir with no ${now:} in it."
            )
        buffers = [(buffer, buffer.clone()) for buffer in module.model.buffers()]
        with (
            progress_bar("Trying the worst batches", None, trainer.is_global_zero),
            torch.random.fork_rng([module.device] if module.device.type == "cuda" else []),
        ):
            spec, precision = module.experiment.encoder, trainer.precision_plugin.train_step_context
            paths = candidates(spec, module.device, str(trainer.precision), module.max_steps)
            accelerate(spec, paths, module.device, precision)
            with module.gathered() as model, decoding_precision(model):
                # A GPU's convolutions and LSTMs round to TF32, and differently for each shape.
                exact = module.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
                check_encoder(model.encoder, None, 1e-3 if exact else 5e-2, spec.allow_padding_leak)
            if module.experiment.batch.device_seconds == "auto" and survives_running_out(module):
                self._find_device_seconds(trainer, module)
            else:
                self._try_worst_batches(trainer, module)
            if trainer.is_global_zero:
                self._save_and_reload(module.prepared.saved)
        for buffer, before in buffers:
            buffer.copy_(before)
        module.model.train()
        log.info(f"Tried the worst batches, decoding and saving in {time.monotonic() - started:.1f} s.")

    def _find_device_seconds(self, trainer: Trainer, module: SpeechModule) -> None:
        """Start from a rank's whole share of a step, and shrink until the worst batches fit."""
        prepared = module.prepared
        loader, plan = prepared.loader, prepared.loader.plan
        padding = max(1.1, loader.min_cost_seconds / float(plan.seconds.mean()))
        if loader.loss_seconds is not None:
            padding += 1.1 * float((loader.loss_seconds / plan.seconds).max())
        share = padding * (
            plan.batch_seconds / trainer.world_size + float(plan.seconds.max() / plan.speeds.min())
        )
        seconds = share / _HEADROOM
        while True:
            prepared.loader = replace(loader, device_seconds=seconds)
            try:
                self._try_worst_batches(trainer, module)
                break
            except BatchTooLarge:
                seconds *= _SHRINK
            gc.collect()  # Only now does the traceback let go of the activations.
            torch.cuda.empty_cache()
        prepared.loader = replace(loader, device_seconds=min(ranks.gather([_HEADROOM * seconds])))
        log.info(f"The device takes batch.device_seconds={prepared.loader.device_seconds:.0f}.")

    def _try_worst_batches(self, trainer: Trainer, module: SpeechModule) -> None:
        loader = module.prepared.loader
        weights = [weight for weight in module.model.train().parameters() if weight.requires_grad]
        with explaining_memory([], loader.device_seconds):
            ballast = [local(weight).new_zeros(_STATE_COPIES * local(weight).numel()) for weight in weights]
        stages = [True] if module.first_stage_steps else []  # That stage is lighter, so one batch tries it.
        loaders = [(loader, module.prepared.num_tokens)]
        loaders += [(each.beside(loader), each.screening.num_tokens) for each in module.prepared.streams]
        for batch in (batch for each in loaders for batch in _worst_batches(*each, trainer.world_size)):
            for first_stage in [*stages, False]:
                module.model.in_first_stage = first_stage
                with explaining_memory(batch.ids, loader.device_seconds):
                    _forward_and_back(trainer, module, batch, weights)
            stages.clear()
        with module.gathered():
            self._evaluate_longest(module)
        del ballast

    def _evaluate_longest(self, module: SpeechModule) -> None:
        """One batch of the longest dev or test clips, which no limit has screened."""
        prepared = module.prepared
        if not (scored := [*prepared.dev.values(), *prepared.test.values()]):
            return
        clips = max(scored, key=lambda clips: clips.corpus.seconds.max())
        seconds, budget = prepared.loader.costs(clips.corpus.seconds), prepared.loader.device_seconds
        rows = np.argsort(-clips.corpus.seconds, kind="stable")[
            : max(1, int(budget / seconds.max()))
        ].tolist()
        utterances, spec = list(clips.corpus.select(rows)), module.experiment.validation
        recognizer = Recognizer(prepared.saved.model.eval(), prepared.saved.tokenizer, spec.search)
        with explaining_memory([utterance.id for utterance in utterances], budget):
            languages, prompts = [row.language for row in utterances], [row.prompt for row in utterances]
            results = list(recognizer.stream(read_or_empty(clips, rows, {}), budget, languages, prompts))
        pairs = zip(utterances, results, strict=True)
        score([Transcript(row.id, row.text, result.text) for row, result in pairs], spec.normalizer)

    def _save_and_reload(self, saved: SavedModel) -> None:
        with tempfile.TemporaryDirectory(prefix=".preflight-", suffix=".draft", dir=self._folder) as scratch:
            folder, model = Path(scratch, "model"), saved.model
            saved.save(folder)
            before = {name: value.cpu().clone() for name, value in own_state(model).items()}
            if borrowed_state(model):  # A second copy of an LLM may not fit, so this one is read into again.
                SavedModel(*describe(folder), model).restore(folder)
            else:
                model = SavedModel.load(folder).model
        for name, value in own_state(model).items():
            if not torch.equal(value.cpu(), before[name]):
                raise HarkenError(
                    f"{name} changes when it is saved and loaded. Check the disk of {folder.parents[1]}."
                )


def survives_running_out(module: SpeechModule) -> bool:
    """Linux kills a process that exhausts the host, and a sharded rank would leave the others waiting."""
    return module.device.type == "cuda" and not module.is_sharded


def _forward_and_back(
    trainer: Trainer, module: SpeechModule, batch: Batch, weights: list[torch.nn.Parameter]
) -> None:
    with trainer.precision_plugin.train_step_context():
        loss = module.model(batch.to(module.device)).sum
    if module.is_sharded:
        loss.backward()
        module.zero_grad()
    else:  # Unlike `backward`, this wakes none of DDP's hooks.
        torch.autograd.grad(loss, weights, allow_unused=True)
    if not loss.isfinite():
        raise HarkenError(
            f"The loss is {loss.item()} before any training, on the batch that starts with "
            f"'{batch.ids[0]}'. Check those utterances, or try trainer.precision=32."
        )


def _worst_batches(loader: StepLoader, num_tokens: np.ndarray, num_ranks: int) -> Iterator[Batch]:
    """The longest clips, the most clips, the longest texts and the dearest losses that a device can get."""
    plan = loader.plan
    slowest, fastest = plan.speeds.min(), plan.speeds.max()
    tried = set()
    orders = [(-plan.seconds, slowest), (plan.seconds, fastest), (-num_tokens, slowest)]
    if loader.loss_seconds is not None:
        orders.append((-loader.loss_seconds, slowest))
    for key, speed in orders:
        rows = np.argsort(key, kind="stable")
        seconds = plan.seconds[rows] / speed
        padded = np.maximum.accumulate(loader.costs(seconds, rows)) * np.arange(1, len(rows) + 1)
        in_share = seconds.cumsum() - seconds <= 1.1 * plan.batch_seconds / num_ranks
        rows = rows[: max(1, int(np.sum(in_share & (padded <= loader.device_seconds))))]
        if frozenset(rows) not in tried:
            tried.add(frozenset(rows))
            draws = Draws(rows, np.full(len(rows), speed), seconds[: len(rows)], seeds=rows)
            yield from loader.load(draws).batches
