"""A whole run, from a recipe to `results.json`; and its parts, for a Trainer of the user's own."""

import logging
import math
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger

from harken.config.resolution import Recipe
from harken.data.sets import join
from harken.files import naming
from harken.nn.fast import unplanned_attention
from harken.signals import handling
from harken.training import process
from harken.training.callbacks.checkpoints import Checkpoints, Signals
from harken.training.callbacks.health import Health, Watchdog
from harken.training.callbacks.label_audit import LabelAudit
from harken.training.callbacks.metrics import Metrics
from harken.training.callbacks.preflight import Preflight
from harken.training.callbacks.progress import Progress, describe_model, describe_run
from harken.training.callbacks.validation import Validation
from harken.training.cores import yielding_to_other_programs
from harken.training.corpora import Corpora
from harken.training.datamodule import SpeechData
from harken.training.distributed.launch import explaining_lost_ranks, requeueing_if_asked
from harken.training.evaluation import Evaluation
from harken.training.extensions import build_callbacks, build_loggers, build_profiler, start_loggers
from harken.training.hardware import Hardware
from harken.training.module import SpeechModule
from harken.training.preparation import prepare, restore_untouched
from harken.training.runs.checkpoints import AtomicCheckpointIO
from harken.training.runs.folder import RunFolder
from harken.training.runs.results import Run, write_results
from harken.training.warm_start import is_adapting

log = logging.getLogger(__name__)

_SETTINGS_OF_A_WHOLE_RUN = (
    *("run_dir", "callbacks", "logger", "checkpoint", "validation.every_steps", "trainer.accelerator"),
    *("trainer.devices", "trainer.num_nodes", "trainer.strategy", "trainer.precision", "trainer.profiler"),
)


def train(recipe: Recipe, callbacks: Sequence[Callback], loggers: Sequence[Logger], started: float) -> Run:
    """Start, resume or extend a run. `started` is the `time.monotonic()` at which it was asked for."""
    draft = recipe.resolve()  # A mistyped setting shows before any data is read.
    hardware = Hardware.of(draft.trainer)
    leads = hardware.launch.is_first
    with process.set_up_for_training(leads), ExitStack() as stack, handling(), explaining_lost_ranks():
        folder = RunFolder(stack.enter_context(hardware.launch.sharing(draft.folder)))
        callbacks = [*build_callbacks(draft), *callbacks]
        loggers = [*loggers, *build_loggers(draft.logger, folder.path)]
        if leads:
            stack.enter_context(naming(folder.path))
            stack.enter_context(folder.claimed(afresh=bool(draft.trainer.fast_dev_run)))
            stack.enter_context(requeueing_if_asked())

        # The data, checked and split. A resumed run gets the rows that it began with.
        earlier = folder.earlier_settings()
        corpora = Corpora.read(recipe, earlier, folder, hardware.own_devices)
        sets, started = corpora.sets, started + corpora.download_seconds

        # The settings, with each `auto` following that data. They must be those of the run in the folder.
        facts = corpora.facts((earlier or draft).data.normalizer)
        recipe = folder.carry_over(recipe, facts)
        asked = recipe.resolve(facts).pinned(earlier)
        folder.require_same(asked, sets.fingerprints)

        # The tokenizer, the model and the plan, from which the run's length follows.
        prepared = prepare(asked, sets, folder, corpora.streams, writes=leads)
        stack.callback(prepared.loader.clips.cache.close)
        facts = replace(facts, adapting=is_adapting(prepared.saved.model))
        first_stage = folder.recall("first_stage_steps")
        experiment = recipe.fix_length(asked, facts, prepared.steps_per_epoch, first_stage)

        if folder.is_finished(experiment.max_steps):
            log.info(f"{folder.path} is already finished. Raise trainer.max_steps to extend it.")
        else:
            checkpoint = folder.starting_point(experiment.max_steps)
            if leads:
                folder.describe(recipe, asked, experiment, sets, prepared.name)
            module, data = SpeechModule(experiment, prepared), SpeechData(prepared, asked.data.num_workers)
            if hardware.is_one_cpu_process(asked.data):
                stack.enter_context(yielding_to_other_programs())
            _fit(module, data, hardware, folder, checkpoint, callbacks, loggers, started)
    results = folder.read_results() if leads else None
    return Run(folder.path, results or {}, example=join(sets.test or sets.dev or sets.train)[0].source)


def _fit(
    module: SpeechModule,
    data: SpeechData,
    hardware: Hardware,
    folder: RunFolder,
    checkpoint: Path | None,
    users_callbacks: list[Callback],
    loggers: list[Logger],
    started: float,
) -> None:
    """Train from `checkpoint` to the end, and score the weights that were best on dev."""
    experiment, prepared = module.experiment, module.prepared
    log.info(describe_model(experiment, prepared.saved))
    log.info(describe_run(experiment, prepared.steps_per_epoch, hardware, folder.path))
    signals, watchdog, health = Signals(), Watchdog(folder), Health()
    validation, metrics, label_audit = Validation(folder.model), Metrics(data), LabelAudit(folder, signals)
    checkpoints = Checkpoints(folder.checkpoints, started, signals)
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in users_callbacks)
    progress = Progress(folder.metrics, metrics, checkpoints, show_bar=not has_own_bar)
    trainer = Trainer(
        **hardware.trainer_arguments(experiment, AtomicCheckpointIO()),
        # In this order, a checkpoint holds all that the others made of its step.
        callbacks=[
            *(signals, Preflight(folder.path), watchdog, health, metrics, validation, label_audit),
            *users_callbacks,
            *(progress, checkpoints),
        ],
        logger=loggers,
        profiler=build_profiler(experiment.trainer, folder.path),
        default_root_dir=folder.path,
        max_steps=experiment.max_steps,
        max_epochs=-1,
        fast_dev_run=experiment.max_steps if experiment.trainer.fast_dev_run else False,
        log_every_n_steps=experiment.trainer.log_every_steps,
        val_check_interval=1,  # After each step, `Validation` says whether one is due.
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,  # `Preflight` has decoded the hardest batch.
        enable_progress_bar=has_own_bar,
        enable_model_summary=False,
    )
    start_loggers(loggers if hardware.launch.is_first else [])
    with unplanned_attention():
        trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)

    validation.restore_best(module)
    module.to(trainer.strategy.root_device)  # Lightning moves it to the host when it is done.
    warnings = list(health.warnings.values())
    dev = _best_on_dev(module, data, validation, folder, warnings) if prepared.dev else None
    test = module.evaluate(data.scored("test")) if prepared.test else None
    suspects = label_audit.suspects(module)
    if trainer.is_global_zero:
        results = {
            "steps": module.steps_done,
            "max_steps": experiment.max_steps,
            "epochs": module.steps_done / prepared.steps_per_epoch,
            "best_step": validation.best_step,
            "skipped_steps": watchdog.skipped_steps,
            "parameters": sum(weight.numel() for weight in module.parameters()),
            "trained_parameters": sum(w.numel() for w in module.parameters() if w.requires_grad),
            "train_seconds": round(checkpoints.train_seconds, 1),
            "untouched_dev": validation.untouched,
            "untouched_test": validation.untouched_test,
        }
        prepared.saved.save(folder.model)
        write_results(folder, experiment, results, dev, test, warnings, suspects)
        final = (dev.metrics("best_dev") if dev else {}) | (test.metrics("test") if test else {})
        for logger in trainer.loggers:
            logger.log_metrics(final, module.steps_done)
            logger.finalize("success")


def _best_on_dev(
    module: SpeechModule, data: SpeechData, validation: Validation, folder: RunFolder, warnings: list[str]
) -> Evaluation:
    """The score of the best weights. If they are worse than the untouched ones, those take their place."""
    dev, saved = validation.best or module.evaluate(data.scored("dev")), module.prepared.saved
    before, after = (validation.untouched or {}).get("mixed_error_rate", math.inf), dev.total.mixed_error_rate
    if leads := module.trainer.is_global_zero:
        shutil.rmtree(folder.trained_model, ignore_errors=True)
    if after >= before:
        kept = f" So {folder.model} is the untouched model, and the trained one is {folder.trained_model}."
        warnings.append(
            f"No checkpoint beats the untouched model on dev. The best had {after:.2f}% at step "
            f"{validation.best_step:,}, against {before:.2f}%.{kept if after > before else ''} "
            "Try a lower optimizer.lr, more steps or more data."
        )
        log.warning(warnings[-1])
    if after <= before:
        return dev
    if leads:
        saved.save(folder.trained_model)
    restore_untouched(module.experiment, saved)
    validation.best_step = 0
    return module.evaluate(data.scored("dev"))


def build(recipe: Recipe) -> tuple[SpeechModule, SpeechData]:
    """The same module and datamodule, with the callbacks that need no run folder."""
    draft = recipe.resolve()
    with process.set_up_for_training():
        if unused := sorted(key for key in recipe.overridden if key.startswith(_SETTINGS_OF_A_WHOLE_RUN)):
            log.warning(f"harken.build leaves these to your Trainer, and ignores them: {', '.join(unused)}.")
        corpora = Corpora.read(recipe, None, None, ["cpu" if draft.trainer.accelerator == "cpu" else "auto"])
        facts = corpora.facts(draft.data.normalizer)
        asked = recipe.resolve(facts).pinned(None)
        prepared = prepare(asked, corpora.sets, None, corpora.streams)
        facts = replace(facts, adapting=is_adapting(prepared.saved.model))
        experiment = recipe.fix_length(asked, facts, prepared.steps_per_epoch)
        log.info(describe_model(experiment, prepared.saved))
    module, data = SpeechModule(experiment, prepared), SpeechData(prepared, asked.data.num_workers)
    module.callbacks = [Preflight(), Watchdog(), Health(), Metrics(data)]
    return module, data
