"""Audits the labels of a run's own training rows, before the model has learnt the wrong ones by heart."""

import logging
from typing import Any

import numpy as np
from lightning import Trainer

from harken import ranks
from harken.console import draws_bars
from harken.data.audit.suspects import Suspect
from harken.data.loading.clips import Clips
from harken.data.sets import model_labelled
from harken.decoding.search import Search
from harken.inference.auditing import find_suspects
from harken.inference.recognizer import Recognizer
from harken.training.callbacks.checkpoints import Signals
from harken.training.callbacks.validation import StepCallback
from harken.training.module import SpeechModule
from harken.training.runs.folder import RunFolder

log = logging.getLogger(__name__)

# Sooner, the model's own errors drown the wrong labels. On AN4, any time from 0.2 to 0.4 of the run serves.
_SHARE_OF_RUN, _LEAST_EPOCHS = 0.3, 20


class LabelAudit(StepCallback):
    """A long run's audit waits in the run folder for the report. A short run's is made at its end."""

    def __init__(self, folder: RunFolder, signals: Signals) -> None:
        self._folder, self._signals, self._is_done = folder, signals, False

    def after_step(self, trainer: Trainer, module: SpeechModule, validated: bool) -> None:
        if self._is_done or not _due_step(module) <= module.steps_done < module.max_steps:
            return
        with module.averaged():
            suspects = _audit(
                module,
                module.max_steps - module.first_stage_steps,
                show_bar=not draws_bars(),  # The run has a bar of its own.
                must_stop=lambda: bool(self._signals.received),
            )
        # A signal must not wait for the audit, which starts again when the run resumes.
        self._is_done = not ranks.highest(self._signals.received)[0]
        if self._is_done and trainer.is_global_zero:
            self._folder.list_suspects(suspects)

    def suspects(self, module: SpeechModule) -> list[Suspect]:
        """For the first rank. All must call it, once the run is over."""
        reads = self._is_done and module.trainer.is_global_zero
        kept = self._folder.read_suspects(module.prepared.loader.clips.corpus) if reads else []
        return kept if ranks.highest(bool(kept))[0] else _audit(module, module.main_steps_done)

    def state_dict(self) -> dict[str, Any]:
        return {"is_done": self._is_done}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._is_done = state_dict["is_done"]


def _due_step(module: SpeechModule) -> int:
    share = round(_SHARE_OF_RUN * (module.max_steps - module.first_stage_steps))
    return module.first_stage_steps + max(share, _LEAST_EPOCHS * module.prepared.loader.plan.steps_per_epoch)


def _audit(module: SpeechModule, num_steps: int, **options: Any) -> list[Suspect]:
    """The rows that people labelled, or as many as `validation.audit_share` allows, drawn at random."""
    saved, loader, spec = module.prepared.saved, module.prepared.loader, module.experiment.validation
    corpus, budget = loader.clips.corpus, spec.audit_share * num_steps * loader.plan.batch_seconds
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~model_labelled(corpus)))
    if not len(chosen := rows[corpus.seconds[rows].cumsum() <= budget]):
        return []
    if len(chosen) < len(rows):
        log.info(
            f"The report audits the labels of {len(chosen):,} of the {len(rows):,} training rows. "
            "`harken check DATA --model RUN` audits all."
        )
    clips, training = Clips(corpus.select(chosen), loader.clips.input_format), saved.model.training
    recognizer = Recognizer(saved.model.eval(), saved.tokenizer, Search(beam=1))
    suspects = find_suspects(recognizer, clips, spec.normalizer, loader.device_seconds, **options)
    saved.model.train(training)
    return suspects
