"""From a composed recipe to the typed experiment. Every setting gets its value here.

In rising order of strength, a value comes from its spec's default, the size, a saved model that the run
starts from, the recipe, or an override. Whatever is then still `auto` follows the corpus.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from harken.config import auto
from harken.config.auto import CorpusFacts
from harken.config.experiment import Experiment, RunLength
from harken.config.settings import Settings, is_overridden, lookup, merge
from harken.errors import HarkenError, suggest
from harken.files import expand_home
from harken.inference.model_folder import describe, find_model_folder
from harken.models.slam import head_pieces_of
from harken.registry import load_plugins

log = logging.getLogger(__name__)

_MOST_WARMUP = 0.5
_ANY_CORPUS = CorpusFacts()


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    """Plain values. Some may be `auto`, and `sizes` holds the defaults that each size brings."""
    own_length: Settings | None = None
    """The recipe's `max_steps` and `max_epochs`, if the user changed them and left the warm-up alone."""
    overridden: frozenset[str] = frozenset()
    """The settings and groups that the overrides name."""
    digests: dict[str, str] = field(default_factory=dict)
    """Of where the rest came from: `harken`'s defaults, and the `user`'s own files."""

    def resolve(self, facts: CorpusFacts = _ANY_CORPUS) -> Experiment:
        """Without `facts` it gives a draft, which shows a mistyped setting and says where the data is."""
        settings = dict(self.settings)
        plugins = settings.get("plugins") or []
        settings["plugins"] = [plugins] if isinstance(plugins, str) else plugins
        load_plugins(settings["plugins"])
        if settings.get("size") == "auto":
            settings["size"] = auto.size(facts)
        settings = _share_source(_inherit_from_saved_model(settings, self.overridden))
        settings = _settle_default_size(settings, self.overridden)
        settings = _keep_published_slam(_prefer_english_encoder(settings, facts))
        settings = _suit_pretrained_encoder(_with_size(settings), self.overridden)
        settings = auto.fill(settings, facts)
        for key in ("baseline", "sizes", "pretrained_lr_factor", "english_encoder", *auto.RULES_KEYS):
            settings.pop(key, None)
        return Experiment.parse(settings)

    def fix_length(
        self, experiment: Experiment, facts: CorpusFacts, steps_per_epoch: int, first_stage: int | None = None
    ) -> Experiment:
        """With its length, first stage and warm-up in steps, which only the model and the plan can tell.

        `first_stage` is the one that a resumed run began with. Extending the run must not bring it back.
        """
        if trial_steps := experiment.trainer.fast_dev_run:
            return experiment.with_length(min(int(trial_steps), steps_per_epoch), first_stage=0, warmup=0)
        resolved = {"size": experiment.size, "batch": {"seconds": experiment.batch.seconds}}
        settings = merge(self.settings, resolved)
        settings = _with_size(settings) if experiment.size in settings.get("sizes", {}) else settings
        max_steps, own_steps = (
            RunLength(**auto.length(merge(settings, {"trainer": limits}), facts)).steps(steps_per_epoch)
            for limits in ({}, self.own_length or {})
        )
        schedule = experiment.schedule
        if first_stage is None or first_stage >= max_steps:
            first_stage = schedule.first_stage(max_steps)
        if max_steps < own_steps:
            own_main = own_steps - schedule.first_stage(own_steps)
            # On less data than it was made for, a recipe's epochs may end within its warm-up.
            own_warmup = schedule.warmup_steps or schedule.warmup(own_steps)
            warmup = round(min(own_warmup / own_main, _MOST_WARMUP) * (max_steps - first_stage))
            log.info(
                f"The run is shorter than the recipe's {own_steps:,} steps, so its warm-up is scaled "
                f"from {own_warmup:,} steps to {warmup:,}."
            )
        else:
            warmup = schedule.model_copy(update={"first_stage_steps": first_stage}).warmup(max_steps)
        return experiment.with_length(max_steps, first_stage, warmup)


def _settle_default_size(settings: Settings, overridden: Collection[str]) -> Settings:
    """`default` is a recipe's own choice of model. Beside an encoder of the user's, it means `tiny`."""
    sizes = dict(settings.get("sizes", {}))
    own = sizes.pop("default", None)
    if settings.get("size") != "default" or own == {}:
        return settings
    encoder = settings.get("encoder") or {}
    pins_tiny = encoder.get("revision") and lookup(sizes, "tiny.encoder") and "size" not in overridden
    if own is None or encoder.get("source") or pins_tiny:
        return settings | {"size": "tiny", "sizes": sizes}
    if encoder.get("frozen") or encoder.get("freeze_convolutions") is False:  # LoRA would undo either.
        return merge({"encoder": {"lora": None}}, settings)
    return settings


def _prefer_english_encoder(settings: Settings, facts: CorpusFacts) -> Settings:
    """It takes the place of the size's, unless a setting names an encoder or was meant for the size's."""
    source, encoder = settings.get("english_encoder"), settings.get("encoder") or {}
    if source and facts.may_be_english and not any(map(encoder.get, ("source", "revision", "window"))):
        return merge(settings, {"encoder": {"source": source}})
    return settings


def _keep_published_slam(settings: Settings) -> Settings:
    """No first stage and no CTC loss ask for SLAM-ASR as it was published, whatever the encoder has."""
    schedule = settings.get("schedule") or {}
    steps = schedule.get("first_stage_steps")
    has_first_stage = schedule.get("first_stage_share") if steps is None else steps
    if lookup(settings, "model.link") == "auto" and not (
        has_first_stage or lookup(settings, "model.ctc_weight")
    ):
        return merge(settings, {"model": {"link": "frames"}})
    return settings


def _share_source(settings: Settings) -> Settings:
    """A speech LLM is one model, so naming either its encoder or its LLM names both."""
    if lookup(settings, "model.kind") != "speech_llm" or lookup(settings, "encoder.kind") != "pretrained":
        return settings
    parts = settings["encoder"], settings["model"]
    shared = {key: part[key] for part in parts for key in ("source", "revision") if part.get(key)}
    return merge({"encoder": shared, "model": shared}, settings)


def _with_size(settings: Settings) -> Settings:
    sizes, size = settings.get("sizes", {}), str(settings.get("size"))
    if sizes and size not in sizes:
        raise HarkenError(f"There is no size '{size}'. {suggest(size, ['auto', *sizes])}")
    return merge(sizes.get(size, {}), settings)


def _suit_pretrained_encoder(settings: Settings, overridden: Collection[str]) -> Settings:
    """A recipe made for training from scratch has a rate that would wipe out what the encoder knows."""
    factor = settings.get("pretrained_lr_factor")
    if factor and lookup(settings, "encoder.kind") == "pretrained":
        settings = merge({"optimizer": {"lr_factors": {"encoder": factor}}}, settings)
    has_lora = lookup(settings, "encoder.lora") not in (None, False)
    if has_lora and is_overridden("encoder.lora", overridden) and "encoder.frozen" not in overridden:
        settings = merge(settings, {"encoder": {"frozen": False}})
    return settings


def _inherit_from_saved_model(settings: Settings, overridden: Collection[str]) -> Settings:
    """Fill in from the saved model whatever the recipe leaves unset or `auto`, and no override names."""
    settings = dict(settings)
    source = lookup(settings, "encoder.source")
    if source and find_model_folder(str(source)):
        given = {key: value for key, value in settings["encoder"].items() if key not in ("kind", "source")}
        saved = describe(source)[0].encoder.model_dump(mode="json") | {"frozen": False}
        settings |= {"encoder": _inherit(given, saved, "encoder", overridden), "encoder_from": source}
        settings = _with_saved_head(settings, source)
    if not (name := settings.get("init_from")):
        return settings
    encoder, model = (part.model_dump(mode="json") for _, part in describe(str(name))[0])
    if (kind := lookup(settings, "encoder.kind")) != encoder["kind"]:
        raise HarkenError(
            f"init_from={name} has a {encoder['kind']} encoder, and this run a {kind} one. Use the recipe "
            f"and encoder that trained it, or take its encoder alone with encoder={name}."
        )
    if lookup(settings, "model.kind") == model["kind"]:
        settings["model"] = _inherit(settings["model"], model, "model", overridden)
        if not (settings.get("tokenizer") or is_overridden("schedule.first_stage_share", overridden)):
            settings = merge(settings, {"schedule": {"first_stage_share": 0}})  # No weight can be new.
    else:
        encoder["frozen"] = False
        settings = _with_saved_head(settings, str(name))
    settings["encoder"] = _inherit(settings["encoder"], encoder, "encoder", overridden)
    recipes_own = settings.get("tokenizer") in (
        {"kind": "auto"},
        {"kind": "character"},
        {"kind": "pretrained"},
    )
    chosen = any(is_overridden(key, overridden) for key in ("tokenizer", "model.head"))
    return {"keep_vocabulary": recipes_own and not chosen} | settings


def _with_saved_head(settings: Settings, name: str) -> Settings:
    """SLAM-ASR reads the CTC head that goes with its encoder."""
    if lookup(settings, "model.kind") != "slam" or "head_pieces" in settings["model"]:
        return settings
    pieces = head_pieces_of(*describe(name)) if find_model_folder(name) else None
    return merge(settings, {"model": {"head_pieces": pieces}})


def _inherit(
    given: Mapping[str, Any], saved: Mapping[str, Any], path: str, overridden: Collection[str]
) -> Settings:
    if given.get("kind") not in (None, "auto", saved.get("kind")):
        return dict(given)  # Another part altogether.
    source = given.get("source")
    if source and saved["source"] not in (source, str(expand_home(source).resolve())):
        raise HarkenError(
            f"{path}.source is {source}, but init_from was trained on {saved['source']}, and its weights "
            "mean nothing beside another. Leave one of the two settings out."
        )
    filled = dict(saved)
    for key, value in given.items():
        if isinstance(value, Mapping) and isinstance(saved.get(key), Mapping):
            filled[key] = _inherit(value, saved[key], f"{path}.{key}", overridden)
        elif key not in saved or (value != "auto" and (value is not None or f"{path}.{key}" in overridden)):
            filled[key] = value
    return filled
