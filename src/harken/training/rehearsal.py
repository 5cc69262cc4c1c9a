"""Before step 1, tries in seconds what would otherwise fail hours in. It changes nothing in the run."""

import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from harken.batch import Batch
from harken.data.plan import Draws
from harken.errors import HarkenError
from harken.inference.model_folder import SavedModel, describe
from harken.inference.recognizer import Recognizer
from harken.nn.weights import borrowed_state, decoding_precision, own_state
from harken.scoring import Transcript, score
from harken.testing import check_encoder
from harken.training.module import SpeechModule, explaining_memory
from harken.training.preparation import Prepared

log = logging.getLogger(__name__)

_STATE_COPIES = 3  # The optimizer's two moments, and the average.


class Rehearsal(Callback):
    def __init__(self, prepared: Prepared, folder: Path) -> None:
        self._saved, self._loader, self._num_tokens = prepared.saved, prepared.loader, prepared.num_tokens
        self._scored, self._folder = [*prepared.dev.values(), *prepared.test.values()], folder

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, started = cast(SpeechModule, pl_module), time.monotonic()
        model = module.model
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        with torch.random.fork_rng([module.device] if module.device.type == "cuda" else []):
            # A GPU's convolutions and LSTMs round to TF32, and differently for each shape.
            with decoding_precision(model):
                exact = module.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
                check_encoder(model.encoder, tolerance=1e-3 if exact else 5e-2)
            for first_stage in {False, module.first_stage_steps > 0}:
                model.in_first_stage = first_stage
                self._train_on_worst_batches(trainer, module)
            self._evaluate_longest(module)
            if trainer.is_global_zero:
                self._save_and_reload()
        for buffer, before in buffers:
            buffer.copy_(before)
        model.train()
        log.info(f"Rehearsed the worst batches, decoding and saving in {time.monotonic() - started:.1f} s.")

    def _train_on_worst_batches(self, trainer: Trainer, module: SpeechModule) -> None:
        weights = {
            name: weight for name, weight in module.model.train().named_parameters() if weight.requires_grad
        }
        ballast: list[torch.Tensor] = []
        for batch in self._worst_batches(trainer.world_size):
            with explaining_memory(batch.ids, module.experiment):
                ballast = ballast or [
                    weight.repeat(_STATE_COPIES, *[1] * weight.ndim).detach() for weight in weights.values()
                ]
                with trainer.precision_plugin.train_step_context():
                    loss = module.model(batch.to(module.device))
                # Unlike `backward`, this leaves no gradient behind and wakes none of DDP's hooks.
                torch.autograd.grad(loss.sum, list(weights.values()), allow_unused=True)
            if not loss.sum.isfinite():
                raise HarkenError(
                    f"The loss is {float(loss.sum)} before any training, on the batch that starts with "
                    f"'{batch.ids[0]}'. Check those utterances, or try trainer.precision=32."
                )

    def _worst_batches(self, num_ranks: int) -> Iterator[Batch]:
        """The longest clips, the most clips, and the longest texts that a device can be given at once."""
        plan = self._loader.plan
        most_audio = plan.batch_seconds / num_ranks + float(plan.seconds.max())
        slowest, fastest = plan.speeds.min(), plan.speeds.max()
        tried = set()
        for key, speed in ((-plan.seconds, slowest), (plan.seconds, fastest), (-self._num_tokens, slowest)):
            rows = np.argsort(key, kind="stable")
            longest, counts = np.maximum.accumulate(plan.seconds[rows] / speed), np.arange(1, len(rows) + 1)
            fits = self._loader.costs(longest) * counts <= self._loader.device_seconds
            rows = rows[: max(1, int(np.sum(fits & (longest * counts <= most_audio))))]
            if frozenset(rows) not in tried:
                tried.add(frozenset(rows))
                draws = Draws(rows, np.full(len(rows), speed), plan.seconds[rows] / speed, seeds=rows)
                yield from self._loader.load(draws).batches

    def _evaluate_longest(self, module: SpeechModule) -> None:
        """One batch of the longest dev or test clips, which no limit has screened."""
        clips = max(self._scored, key=lambda clips: clips.corpus.seconds.max())
        seconds, budget = clips.corpus.seconds, module.experiment.batch.device_seconds
        rows = np.argsort(-seconds, kind="stable")[
            : max(1, int(budget / self._loader.costs(seconds).max()))
        ].tolist()
        utterances = list(clips.corpus.select(rows))
        recognizer = Recognizer(
            module.model.eval(), self._saved.tokenizer, module.experiment.validation.search
        )
        with explaining_memory([utterance.id for utterance in utterances], module.experiment):
            results = list(
                recognizer.stream(map(clips.read, rows), budget, [row.language for row in utterances])
            )
        transcripts = [
            Transcript(row.id, row.text, result.text) for row, result in zip(utterances, results, strict=True)
        ]
        score(transcripts, module.experiment.validation.normalizer)

    def _save_and_reload(self) -> None:
        with tempfile.TemporaryDirectory(prefix=".rehearsal-", dir=self._folder) as scratch:
            folder, model = Path(scratch, "model"), self._saved.model
            self._saved.save(folder)
            if borrowed_state(model):  # A second copy of an LLM may not fit, so this one is read into again.
                before, reloaded = {name: value.clone() for name, value in own_state(model).items()}, model
                SavedModel(*describe(folder), model).restore(folder)
            else:
                before, reloaded = own_state(model), SavedModel.load(folder).model
        for name, value in own_state(reloaded).items():
            if not torch.equal(value.cpu(), before[name].cpu()):
                raise HarkenError(
                    f"{name} changes when it is saved and loaded. Check the disk of {self._folder}."
                )
