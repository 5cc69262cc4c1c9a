"""What a run takes over from a saved model: its shape, its vocabulary and its weights."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from harken.errors import HarkenError
from harken.files import expand_home
from harken.inference.model_folder import SavedModel, describe, find_model_folder, read_weights
from harken.models.ctc_vocabulary import keep_or_replace
from harken.nn.vocabulary import copy_rows, shared_rows
from harken.nn.weights import fingerprint, origin, overwrite, plain_name
from harken.text.tokenizers import Tokenizer
from harken.text.tokenizers.base import list_characters
from harken.text.tokenizers.character import CharacterTokenizer
from harken.text.tokenizers.pretrained import PretrainedTokenizer
from harken.training.experiment import Experiment
from harken.training.settings import Settings, is_overridden, lookup, merge

log = logging.getLogger(__name__)


def inherit_settings(settings: Settings, overridden: Collection[str]) -> Settings:
    """Fill in from the saved model whatever the recipe leaves unset or `auto`, and no override names."""
    settings = dict(settings)
    source = lookup(settings, "encoder.source")
    if source and find_model_folder(str(source)):
        given = {key: value for key, value in settings["encoder"].items() if key not in ("kind", "source")}
        saved = describe(source)[0].encoder.model_dump(mode="json") | {"frozen": False}
        settings |= {"encoder": _fill(given, saved, "encoder", overridden), "encoder_from": source}
    if not (name := settings.get("init_from")):
        return settings
    encoder, model = (part.model_dump(mode="json") for _, part in describe(str(name))[0])
    if (kind := lookup(settings, "encoder.kind")) != encoder["kind"]:
        raise HarkenError(
            f"init_from={name} has a {encoder['kind']} encoder, and this run a {kind} one. Use the recipe "
            f"and encoder that trained it, or take its encoder alone with encoder={name}."
        )
    if lookup(settings, "model.kind") == model["kind"]:
        settings["model"] = _fill(settings["model"], model, "model", overridden)
        if not (settings.get("tokenizer") or is_overridden("schedule.first_stage_share", overridden)):
            settings = merge(settings, {"schedule": {"first_stage_share": 0}})  # No weight can be new.
    else:
        encoder["frozen"] = False
    settings["encoder"] = _fill(settings["encoder"], encoder, "encoder", overridden)
    recipes_own = settings.get("tokenizer") in ({"kind": "auto"}, {"kind": "character"})
    chosen = any(is_overridden(key, overridden) for key in ("tokenizer", "model.head"))
    return {"keep_vocabulary": recipes_own and not chosen} | settings


def _fill(
    given: Mapping[str, Any], saved: Mapping[str, Any], path: str, overridden: Collection[str]
) -> Settings:
    if given.get("kind") not in (None, "auto", saved.get("kind")):
        return dict(given)  # Another part altogether.
    if (source := given.get("source")) and saved["source"] not in (
        source,
        str(expand_home(source).resolve()),
    ):
        raise HarkenError(
            f"{path}.source is {source}, but init_from was trained on {saved['source']}, and its weights "
            "mean nothing beside another. Leave one of the two settings out."
        )
    filled = dict(saved)
    for key, value in given.items():
        if isinstance(value, Mapping) and isinstance(saved.get(key), Mapping):
            filled[key] = _fill(value, saved[key], f"{path}.{key}", overridden)
        elif key not in saved or (value != "auto" and (value is not None or f"{path}.{key}" in overridden)):
            filled[key] = value
    return filled


def inherit_tokenizer(experiment: Experiment, trained: Tokenizer) -> Tokenizer:
    """That of `init_from`, where it is wanted and covers the text that gave `trained`."""
    if not (experiment.init_from and experiment.keep_vocabulary and experiment.tokenizer):
        return trained
    saved = describe(experiment.init_from)[1]
    if isinstance(saved, CharacterTokenizer):
        return keep_or_replace(saved.pieces, trained, "auto")
    if isinstance(saved, PretrainedTokenizer):
        return trained
    if uncovered := set("".join(trained.pieces)).difference(saved.pieces):
        log.info(f"The vocabulary of init_from lacks {list_characters(uncovered)}, so a new one is trained.")
        return trained
    return saved


def inherit_weights(experiment: Experiment, new: SavedModel) -> None:
    """A model from the hub has nothing to copy: its settings name its weights."""
    if folder := experiment.init_from and find_model_folder(experiment.init_from):
        _copy(folder, new, f"init_from={experiment.init_from}", prefix="")
    if folder := experiment.encoder_from and find_model_folder(experiment.encoder_from):
        _copy(folder, new, f"encoder={experiment.encoder_from}", prefix="encoder.")


def _copy(folder: Path, new: SavedModel, place: str, prefix: str) -> None:
    (architecture, tokenizer), (stored, base) = describe(folder), read_weights(folder)
    stored = {plain_name(name): value for name, value in stored.items() if name.startswith(prefix)}
    targets = {plain_name(name): value for name, value in new.model.state_dict(keep_vars=True).items()}
    same_kind = architecture.model.kind == new.architecture.model.kind
    if base and same_kind and not prefix:
        borrowed = {name: w for name, w in targets.items() if origin(w) == "borrowed" and name not in stored}
        if fingerprint(borrowed) != base:
            raise HarkenError(
                f"{place}: its pretrained weights are no longer those that it names. Restore them."
            )
    if homeless := [name for name in stored if name not in targets]:
        fact = f"{place}: {len(homeless)} of its weights, such as {homeless[0]}, have no place in this run."
        if same_kind or prefix:
            raise HarkenError(f"{fact} Leave out the settings that remove them.")
        log.warning(fact)
    per_token = {id(weight) for layer in new.model.vocabulary_layers() for weight in layer.parameters()}
    pairs = [(name, targets[name], value) for name, value in stored.items() if name in targets]
    for name, target, value in pairs:
        if id(target) in per_token and target.shape[1:] == value.shape[1:]:
            copy_rows(target, new.tokenizer.pieces, value, tokenizer.pieces)
        elif target.shape == value.shape:
            overwrite(target, value)
        else:
            raise HarkenError(
                f"{place}: its {name} is {tuple(value.shape)}, and this run's is {tuple(target.shape)}. "
                "Leave out the settings that change the model's shape."
            )
    if any(id(target) in per_token for _, target, _ in pairs) and new.tokenizer.pieces != tokenizer.pieces:
        shared = len(shared_rows(new.tokenizer.pieces, tokenizer.pieces))
        log.info(f"{shared} of the {new.tokenizer.vocab_size} tokens keep their weights from {place}.")
