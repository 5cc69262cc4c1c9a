"""Says when Lightning validates, and keeps the weights that were best on dev."""

import logging
import sys
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from torch import Tensor

from harken.nn.weights import load_exactly, trained_state
from harken.training.evaluation import Evaluation
from harken.training.module import SpeechModule
from harken.training.warm_start import is_all_loaded

log = logging.getLogger(__name__)


class Validation(Callback):
    """Lightning's own interval would count from each resume, and from the start of a first stage."""

    def __init__(self, model_folder: Path) -> None:
        self._model_folder = model_folder
        self.untouched: dict[str, Any] | None = None
        """The dev score before step 1, of a model that could already write text."""
        self.untouched_test: dict[str, Any] | None = None
        self.best: Evaluation | None = None
        """That of the best weights, unless a resume or a lost clip has come since."""
        self.best_step = 0
        self._best_rate = float("inf")
        self._best_hypotheses: list[str | None] = []
        self._best_weights: dict[str, Tensor] = {}
        self._validated_step: int | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if not module.steps_done and is_all_loaded(module.prepared.saved.model) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            with module.gathered():
                self.untouched = _score_untouched(module, "dev")
                self.untouched_test = _score_untouched(module, "test")

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        interval = module.experiment.validation.interval(module.max_steps - module.first_stage_steps)
        due = module.main_steps_done > 0 and module.main_steps_done % interval == 0
        trainer.val_check_batch = 1 if due or module.steps_done == module.max_steps else sys.maxsize

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._keep_if_best(module, module.evaluation)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self._validated_step != module.steps_done:  # A callback stopped the run between two epochs.
            with module.averaged():
                evaluation = module.evaluate(module.prepared.dev) if module.prepared.dev else None
            self._keep_if_best(module, evaluation)

    def restore_best(self, module: SpeechModule) -> None:
        load_exactly(module.model, self._best_weights, trained_state(module.model))

    def state_dict(self) -> dict[str, Any]:
        best = {"step": self.best_step, "rate": self._best_rate, "weights": self._best_weights}
        untouched = {"untouched": self.untouched, "untouched_test": self.untouched_test}
        return best | untouched | {"hypotheses": self._best_hypotheses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_step, self._best_rate = state_dict["step"], state_dict["rate"]
        self._best_weights, self.untouched = state_dict["weights"], state_dict["untouched"]
        self._best_hypotheses = state_dict.get("hypotheses", [])
        self.untouched_test = state_dict.get("untouched_test")

    def _keep_if_best(self, module: SpeechModule, evaluation: Evaluation | None) -> None:
        """With no dev set, the latest weights count as the best."""
        self._validated_step = module.steps_done
        if evaluation:
            if not self._is_best(module, evaluation):
                return
            self._best_rate, self._best_hypotheses = evaluation.total.mixed_error_rate, evaluation.hypotheses
        self.best, self.best_step = evaluation, module.steps_done
        with module.averaged() as model:
            self._best_weights = {name: value.cpu().clone() for name, value in trained_state(model).items()}
            if module.trainer.is_global_zero:
                module.prepared.saved.save(self._model_folder)

    def _is_best(self, module: SpeechModule, evaluation: Evaluation) -> bool:
        rate, best_rate = evaluation.total.mixed_error_rate, self._best_rate
        if self._best_hypotheses and None in (*evaluation.hypotheses, *self._best_hypotheses):
            # A clip that has vanished must not count against the weights that came after.
            normalizer = module.experiment.validation.normalizer
            rate, best_rate = evaluation.rates_beside(self._best_hypotheses, normalizer)
            self.best = None
        return rate <= best_rate  # A tie goes to the later weights.


def _score_untouched(module: SpeechModule, split: str) -> dict[str, Any] | None:
    if not (sets := getattr(module.prepared, split)):
        return None
    evaluation = module.evaluate(sets)
    log.info(f"Untouched, on {split}: {evaluation.total}")
    return evaluation.as_dict()


class StepCallback(Callback):
    """The base of the callbacks that act when a step is over, its validation included."""

    def after_step(self, trainer: Trainer, module: SpeechModule, validated: bool) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        # `Validation` has set the interval to 1 if one is due, and Lightning validates before it stops.
        if not (trainer.val_check_batch == 1 or trainer.should_stop):
            self.after_step(trainer, module, validated=False)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self.after_step(trainer, module, validated=True)
