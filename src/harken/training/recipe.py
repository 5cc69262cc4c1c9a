"""A recipe with the user's overrides, and its resolution against a corpus."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harken.errors import HarkenError, suggest
from harken.nn.features import FeaturesSpec
from harken.registry import load_plugins
from harken.training import auto
from harken.training.auto import CorpusFacts
from harken.training.experiment import Experiment

log = logging.getLogger(__name__)

Settings = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    """Plain values. Some may be `auto`, and `sizes` holds the defaults that each size brings."""
    own_length: Settings | None = None
    """The recipe's `max_steps` and `max_epochs`, if the user changed them and left the warm-up alone."""

    def resolve(self, facts: CorpusFacts) -> Experiment:
        settings = dict(self.settings)
        plugins = settings.get("plugins") or []
        settings["plugins"] = [plugins] if isinstance(plugins, str) else plugins
        load_plugins(settings["plugins"])
        sizes = settings.pop("sizes", {})
        if settings.get("size") == "auto":
            settings["size"] = auto.size(facts)
        if sizes and (size := str(settings.get("size"))) not in sizes:
            raise HarkenError(f"There is no size '{size}'. {suggest(size, ['auto', *sizes])}")
        settings = merge(sizes.get(settings.get("size"), {}), settings)
        return Experiment.parse(_fill_autos(settings, facts))

    def fix_length(self, facts: CorpusFacts, steps_per_epoch: int) -> tuple[Experiment, int]:
        """The experiment with its length and warm-up in steps, and that length."""
        experiment = self.resolve(facts)
        schedule, max_steps = experiment.schedule, experiment.trainer.steps(steps_per_epoch)
        own = Recipe(merge(self.settings, {"trainer": self.own_length or {}})).resolve(facts)
        own_steps = own.trainer.steps(steps_per_epoch)
        if max_steps < own_steps:
            warmup = round(schedule.warmup(own_steps) * max_steps / own_steps)
            log.info(
                f"The run is shorter than the recipe's {own_steps:,} steps, so its warm-up is scaled "
                f"from {schedule.warmup(own_steps):,} steps to {warmup:,}."
            )
        else:
            warmup = schedule.warmup(max_steps)
        fixed = {
            "trainer": {"max_steps": max_steps, "max_epochs": None},
            "schedule": {"warmup_steps": warmup},
        }
        return Experiment.parse(merge(experiment.model_dump(), fixed)), max_steps


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if nested else value
    return merged


def _fill_autos(settings: Settings, facts: CorpusFacts) -> Settings:
    auto_tokenizer = _get(settings, "tokenizer") == {"kind": "auto"}
    if _get(settings, "tokenizer.kind") == "auto":
        chosen = auto.tokenizer(facts) if auto_tokenizer else {"kind": "bpe"}
        settings = merge(settings, {"tokenizer": chosen})
    if _get(settings, "encoder.features.kind") == "auto":
        given = {key: value for key, value in _get(settings, "encoder.features").items() if key != "kind"}
        settings = merge(settings, {"encoder": {"features": auto.features(facts) | given}})
    if _get(settings, "encoder.subsampling.factor") == "auto":
        features = FeaturesSpec.parse(_get(settings, "encoder.features") or {}, "encoder.features")
        factor = auto.subsampling_factor(facts, features.frames_per_second, auto_tokenizer)
        settings = merge(settings, {"encoder": {"subsampling": {"factor": factor}}})
    if _get(settings, "batch.seconds") == "auto":
        settings = merge(settings, {"batch": {"seconds": auto.batch_seconds(facts)}})
    if _get(settings, "trainer.max_steps") in ("auto", None):
        seconds = _get(settings, "batch.seconds")
        needed = (
            _get(settings, "trainer.max_epochs") is None and isinstance(seconds, int | float) and seconds > 0
        )
        settings = merge(
            settings, {"trainer": {"max_steps": auto.max_steps(facts, seconds) if needed else None}}
        )
    if facts.feature_dim is not None:  # Speed perturbation resamples a waveform.
        settings = merge(settings, {"augment": {"speeds": [1.0]}})
    return settings


def _get(settings: Any, path: str) -> Any:
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, Mapping) else None
    return settings
