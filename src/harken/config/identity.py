"""Which settings make a run the run that it is, and how an upgrade of Harken leaves them alone."""

import logging
from dataclasses import replace
from typing import Any

from harken.config.auto import RULES_KEYS
from harken.config.experiment import Experiment
from harken.config.resolution import Recipe
from harken.config.settings import Settings, flatten, is_overridden, merge

log = logging.getLogger(__name__)

# These may change on resume. The data is compared by content instead, so it may move.
_FREE_SETTINGS = (
    *("recipe", "run_dir", "variant", "plugins", "logger.", "callbacks.", "trainer.", "checkpoint."),
    *(
        "batch.device_seconds",
        "validation.every_steps",
        "validation.audit_share",
        "validation.by",
        "data.num_workers",
        "data.cache_mb",
    ),
    *("data.corpus", "data.root", "data.train", "data.dev.", "data.test", "data.remap"),
    *("data.allow_", "data.disk_cache_mb", "data.max_lost_share", "augment.on_device"),
)
_CHOSEN_BY_GROUP = {"data": "data.corpus"} | {
    group: f"{group}.kind" for group in ("encoder", "model", "tokenizer", "optimizer")
}


def binding(experiment: Experiment) -> dict[str, Any]:
    """The settings that define the experiment, by dotted path."""
    settings = flatten(experiment.model_dump(mode="json"))
    return {key: value for key, value in settings if not key.startswith(_FREE_SETTINGS)}


def differences(earlier: Experiment, later: Experiment) -> dict[str, tuple[Any, Any]]:
    before, now = binding(earlier), binding(later)
    pairs = {key: (before.get(key), now.get(key)) for key in sorted(before | now)}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def with_earlier_defaults(
    recipe: Recipe, asked: Experiment, earlier: Experiment, overridden: set[str], max_steps: int
) -> Recipe:
    """The recipe for a run that began when Harken's defaults were different.

    `overridden` is what the command names, or named then. If any of that has changed, the recipe is
    returned as it is, and will be refused.
    """
    changed = differences(earlier, asked)
    keys = {_CHOSEN_BY_GROUP.get(key, key) for key in overridden}
    # An override such as `schedule={decay:cosine}` names the settings within it, and leaves the rest alone.
    named = [key for key in keys if not is_overridden(key, keys - {key})]
    if asked.recipe != earlier.recipe or any(is_overridden(path, changed) for path in named):
        return recipe
    if changed:
        log.info(
            f"Harken's defaults have changed since this run began. It keeps its own {', '.join(changed)}."
        )
    settings = _keep_binding(earlier.model_dump(mode="json"), asked.model_dump(mode="json"))
    if not {"trainer.max_steps", "trainer.max_epochs"} & overridden:
        settings = merge(settings, {"trainer": {"max_steps": max_steps, "max_epochs": None}})
    settings["sizes"] = {earlier.size: {}}  # Whatever its size brought is spelled out already.
    return replace(recipe, settings=settings | {key: recipe.settings.get(key) for key in RULES_KEYS})


def _keep_binding(before: Settings, now: Settings, prefix: str = "") -> Settings:
    kept = dict(before)
    for key, value in now.items():
        path = f"{prefix}{key}."
        if path.startswith(_FREE_SETTINGS):
            kept[key] = value
        elif any(free.startswith(path) for free in _FREE_SETTINGS):
            kept[key] = _keep_binding(before[key], value, path)
    return kept
