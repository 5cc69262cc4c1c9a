"""A whole run, from a recipe to `results.json`."""

import logging
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning import Trainer

from harken.data.sets import Sets, join, read_sets
from harken.data.utterance import Utterance
from harken.inference.recognizer import Recognizer
from harken.scoring import write_transcripts
from harken.training.auto import CorpusFacts
from harken.training.averaging import Averaging
from harken.training.checkpoints import Checkpoints, newest_whole_checkpoint, step_of
from harken.training.datamodule import SpeechData, default_workers
from harken.training.experiment import Experiment
from harken.training.hardware import build_trainer, keep_freed_memory
from harken.training.module import SpeechModule
from harken.training.preparation import Prepared, prepare
from harken.training.progress import Reporter
from harken.training.recipe import Recipe
from harken.training.rehearsal import Rehearsal
from harken.training.run_folder import RunFolder
from harken.training.validation import Evaluation, Validation
from harken.training.watchdog import Watchdog

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    folder: Path
    results: dict[str, Any] | None
    """None on ranks other than the first, and when a signal stopped the run."""
    example: Utterance
    """One that training never saw."""
    stopped_by: int = 0


def train(recipe: Recipe, started: float) -> Outcome:
    """Start, resume or extend a run. `started` is the `time.monotonic()` at which the command began."""
    draft = recipe.resolve(CorpusFacts())  # Finds a mistyped setting before any data is read.
    keep_freed_memory()
    folder = RunFolder(draft.folder)
    trainer = build_trainer(draft.trainer, folder.path)
    if not trainer.is_global_zero:
        logging.getLogger("harken").setLevel(logging.ERROR)
    before_download = time.monotonic()
    paths = draft.data.locate()
    started += time.monotonic() - before_download
    with folder.claimed() if trainer.is_global_zero else nullcontext():
        if draft.data.corpus == "demo" and not draft.data.train:
            log.info("The demo corpus is synthetic speech. Set data.train=PATH to train on your own.")
        sets = read_sets(draft.data, paths)
        results, stopped_by = _run(recipe, sets, folder, trainer, started)
    return Outcome(folder.path, results, join(sets.test or sets.dev)[0], stopped_by)


def _run(
    recipe: Recipe, sets: Sets, folder: RunFolder, trainer: Trainer, started: float
) -> tuple[dict[str, Any] | None, int]:
    facts = CorpusFacts.of(join(sets.train), recipe.resolve(CorpusFacts()).data.normalizer)
    asked = recipe.resolve(facts)
    earlier_steps = folder.require_same(asked, sets.fingerprints)
    num_workers = asked.data.num_workers
    if num_workers == "auto":
        num_workers = default_workers(trainer.strategy.root_device.type == "cuda", trainer.num_devices)
    cache_bytes = asked.data.cache_mb * 2**20 / trainer.num_devices / max(1, num_workers)
    prepared = prepare(asked, sets, folder, cache_bytes, writes=trainer.is_global_zero)
    experiment, max_steps = recipe.fix_length(facts, prepared.loader.plan.steps_per_epoch)

    if earlier_steps is not None and max_steps < earlier_steps:
        folder.refuse([f"  trainer.max_steps: {earlier_steps} there, {max_steps} now"])
    if (results := folder.read_results()) and results["steps"] == max_steps:
        log.info(
            f"{folder.path} is already finished. Raise trainer.max_steps to extend it, or set another run_dir."
        )
        return results if trainer.is_global_zero else None, 0
    checkpoint = newest_whole_checkpoint(folder.checkpoints)
    if results and not checkpoint:
        folder.refuse([f"  it finished at step {results['steps']}, and has no checkpoint to extend it from"])
    if earlier_steps is not None and max_steps > earlier_steps:
        log.info(
            f"Extending the run from {earlier_steps:,} to {max_steps:,} steps. The schedule stretches to fit."
        )
    if checkpoint:
        log.info(f"Resuming from step {step_of(checkpoint):,}.")
    if trainer.is_global_zero:
        folder.describe(asked, experiment, sets.fingerprints)
    _announce(experiment, prepared, max_steps, trainer)

    module = SpeechModule(prepared.saved.model, experiment, max_steps)
    averaging = Averaging(module.model, experiment.averaging.share)
    validation = Validation(prepared.saved, prepared.dev, averaging, folder.model)
    watchdog = Watchdog(folder, len(prepared.num_tokens), experiment.data.max_lost_share)
    checkpoints = Checkpoints(folder.checkpoints, started)
    scored = [*prepared.dev.values(), *prepared.test.values()]
    rehearsal = Rehearsal(prepared.saved, prepared.loader, prepared.num_tokens, scored, folder.path)
    # In this order, a checkpoint holds all that the others made of its step.
    trainer.callbacks += [
        rehearsal,
        watchdog,
        averaging,
        validation,
        Reporter(folder.metrics, validation),
        checkpoints,
    ]
    trainer.fit(module, SpeechData(prepared.loader, num_workers), ckpt_path=checkpoint, weights_only=True)
    if checkpoints.stopped_by:
        log.info(f"Stopped and saved at step {module.steps_done:,}. Run the same command again to resume.")
        return None, checkpoints.stopped_by

    validation.restore_best()
    scores = _score_and_save(experiment, prepared, folder, trainer)
    if not trainer.is_global_zero:
        return None, 0
    results = {
        "steps": max_steps,
        "best_step": validation.best_step,
        "skipped_steps": watchdog.skipped_steps,
        "parameters": _count_parameters(prepared),
        "train_seconds": round(checkpoints.train_seconds, 1),
    } | scores
    folder.write_results(results)
    return results, 0


def _score_and_save(
    experiment: Experiment, prepared: Prepared, folder: RunFolder, trainer: Trainer
) -> dict[str, Any]:
    recognizer = Recognizer(prepared.saved.model.to(trainer.strategy.root_device), prepared.saved.tokenizer)
    if trainer.is_global_zero:
        prepared.saved.save(folder.model)
    scores: dict[str, Any] = {"dev": None, "test": None}
    for split, sets in (("dev", prepared.dev), ("test", prepared.test)):
        if not sets:
            continue
        evaluation = Evaluation.of(
            recognizer, sets, experiment.validation.normalizer, experiment.batch.device_seconds
        )
        scores[split] = evaluation.as_dict()
        for name, transcripts in evaluation.transcripts.items():
            log.info(f"{split:<6}{name}: {evaluation.by_set[name]}")
            if trainer.is_global_zero:
                write_transcripts(folder.path / "hypotheses" / f"{split}-{name}.jsonl", transcripts)
    return scores


def _announce(experiment: Experiment, prepared: Prepared, max_steps: int, trainer: Trainer) -> None:
    saved, epochs = prepared.saved, max_steps / prepared.loader.plan.steps_per_epoch
    log.info(
        f"Model: {experiment.encoder.kind} with {experiment.model.kind}, size {experiment.size}, "
        f"{_count_parameters(prepared):,} parameters, {1000 * saved.model.encoder.frame_seconds:.0f} ms frames, "
        f"{saved.tokenizer.vocab_size} {experiment.tokenizer.kind} tokens."
    )
    log.info(
        f"Run: {max_steps:,} steps of {experiment.batch.seconds:g} s ({epochs:.3g} epochs) with "
        f"{experiment.optimizer.kind}, on {trainer.world_size} x {trainer.strategy.root_device.type} "
        f"in {trainer.precision}, into {experiment.folder}."
    )


def _count_parameters(prepared: Prepared) -> int:
    return sum(weight.numel() for weight in prepared.saved.model.parameters())
