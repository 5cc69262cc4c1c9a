"""Scores the averaged weights on the dev sets during a run, and keeps the best."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Trainer
from torch import Tensor

from harken.data.clips import Clips
from harken.inference.evaluation import decode_corpus
from harken.inference.model_folder import SavedModel
from harken.inference.recognizer import Recognizer
from harken.scoring import Score, Transcript, score
from harken.training.averaging import Averaging
from harken.training.callback import StepCallback
from harken.training.experiment import Experiment
from harken.training.module import SpeechModule


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Named sets, each scored alone and all together."""

    transcripts: dict[str, list[Transcript]]
    total: Score
    by_set: dict[str, Score]

    @classmethod
    def of(cls, recognizer: Recognizer, sets: Mapping[str, Clips], experiment: Experiment) -> "Evaluation":
        normalizer, batch_seconds = experiment.validation.normalizer, experiment.batch.device_seconds
        training = recognizer.model.training
        recognizer.model.eval()
        transcripts = {name: decode_corpus(recognizer, clips, batch_seconds) for name, clips in sets.items()}
        recognizer.model.train(training)
        total = score([transcript for part in transcripts.values() for transcript in part], normalizer)
        by_set = {
            name: score(part, normalizer) if len(sets) > 1 else total for name, part in transcripts.items()
        }
        return cls(transcripts, total, by_set)

    def as_dict(self) -> dict[str, Any]:
        return self.total.as_dict() | {"sets": {name: part.as_dict() for name, part in self.by_set.items()}}


class Validation(StepCallback):
    """Decodes as `harken evaluate` does, in fp32, so that the two agree."""

    def __init__(
        self, saved: SavedModel, sets: Mapping[str, Clips], averaging: Averaging, folder: Path
    ) -> None:
        self._saved, self._sets, self._averaging, self._folder = saved, sets, averaging, folder
        self.latest: Evaluation | None = None
        """The evaluation of the step just taken, if it had one."""
        self.best_step = 0
        self._best_rate = float("inf")
        self._best_weights: dict[str, Tensor] = {}

    def after_step(self, trainer: Trainer, module: SpeechModule) -> None:
        spec, step = module.experiment.validation, module.steps_done
        self.latest = None
        if step % spec.interval(module.max_steps) and step < module.max_steps:
            return
        with self._averaging.applied():
            recognizer = Recognizer(module.model, self._saved.tokenizer)
            self.latest = Evaluation.of(recognizer, self._sets, module.experiment)
            # A tie goes to the later weights, which have seen more.
            if self.latest.total.mixed_error_rate <= self._best_rate:
                self.best_step, self._best_rate = step, self.latest.total.mixed_error_rate
                self._best_weights = {
                    name: value.cpu().clone() for name, value in module.model.state_dict().items()
                }
                if trainer.is_global_zero:
                    self._saved.save(self._folder)

    def restore_best(self) -> None:
        self._saved.model.load_state_dict(self._best_weights)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.best_step, "rate": self._best_rate, "weights": self._best_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_step, self._best_rate = state_dict["step"], state_dict["rate"]
        self._best_weights = state_dict["weights"]
