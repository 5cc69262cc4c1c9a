"""What a run takes over from a saved model: its shape, its vocabulary and its weights."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from harken.errors import HarkenError
from harken.inference.model_folder import SavedModel, describe, find_model_folder
from harken.models.ctc_vocabulary import keep_or_replace
from harken.nn.vocabulary import copy_rows, shared_rows
from harken.nn.weights import borrowed_state, origin, overwrite
from harken.text.tokenizers import Tokenizer
from harken.text.tokenizers.base import list_characters
from harken.text.tokenizers.character import CharacterTokenizer
from harken.text.tokenizers.pretrained import PretrainedTokenizer
from harken.training.experiment import Experiment
from harken.training.settings import Settings, lookup

log = logging.getLogger(__name__)


def inherit_settings(settings: Settings) -> Settings:
    """Fill in from the saved model whatever the recipe and the overrides leave unset or `auto`."""
    settings = dict(settings)
    source = lookup(settings, "encoder.source")
    if source and find_model_folder(str(source)):
        given = {key: value for key, value in settings["encoder"].items() if key not in ("kind", "source")}
        saved = describe(source)[0].encoder.model_dump(mode="json") | {"frozen": False}
        settings |= {"encoder": _fill(given, saved), "encoder_from": source}
    if name := settings.get("init_from"):
        architecture = describe(str(name))[0].model_dump(mode="json")
        kind = architecture["encoder"]["kind"]
        if (given_kind := lookup(settings, "encoder.kind")) != kind:
            raise HarkenError(
                f"init_from={name} has a {kind} encoder, and this run a {given_kind} one. Use the recipe and "
                f"encoder that trained it, or take its encoder alone with encoder={name}."
            )
        for part, saved in architecture.items():
            if lookup(settings, f"{part}.kind") == saved["kind"]:
                settings[part] = _fill(settings[part], saved)
        settings.setdefault("keep_vocabulary", settings.get("tokenizer") == {"kind": "auto"})
    return settings


def _fill(given: Mapping[str, Any], saved: Mapping[str, Any]) -> Settings:
    if any(given.get(key) not in (None, "auto", saved.get(key)) for key in ("kind", "source")):
        return dict(given)  # Another part altogether.
    filled = dict(saved)
    for key, value in given.items():
        if isinstance(value, Mapping) and isinstance(saved.get(key), Mapping):
            filled[key] = _fill(value, saved[key])
        elif value not in (None, "auto") or key not in saved:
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
    if experiment.init_from:
        old = SavedModel.load(experiment.init_from)
        same_kind = old.architecture.model.kind == new.architecture.model.kind
        _copy(old, new, f"init_from={experiment.init_from}", prefix="", all_must_fit=same_kind)
    if experiment.encoder_from:
        old = SavedModel.load(experiment.encoder_from)
        _copy(old, new, f"encoder={experiment.encoder_from}", prefix="encoder.", all_must_fit=True)


def _copy(old: SavedModel, new: SavedModel, place: str, prefix: str, *, all_must_fit: bool) -> None:
    targets, borrowed = _weights(new.model), set(map(id, borrowed_state(old.model).values()))
    per_token = {id(weight) for layer in new.model.vocabulary_layers() for weight in layer.parameters()}
    homeless = []
    for name, value in _weights(old.model).items():
        target = targets.get(name)
        if not name.startswith(prefix):
            continue
        if id(value) in borrowed and (target is None or origin(target) == "borrowed"):
            continue  # The new model has its own source for these.
        if target is None:
            homeless.append(name)
        elif id(target) in per_token and target.shape[1:] == value.shape[1:]:
            copy_rows(target, new.tokenizer.pieces, value, old.tokenizer.pieces)
        elif target.shape == value.shape:
            overwrite(target, value)
        else:
            raise HarkenError(
                f"{place}: its {name} is {tuple(value.shape)}, and this run's is {tuple(target.shape)}. "
                "Leave out the settings that change the model's shape."
            )
    if homeless:
        fact = f"{place}: {len(homeless)} of its weights, such as {homeless[0]}, have no place in this run."
        if all_must_fit:
            raise HarkenError(f"{fact} Leave out the settings that remove them.")
        log.warning(fact)
    if per_token and not prefix and new.tokenizer.pieces != old.tokenizer.pieces:
        shared = len(shared_rows(new.tokenizer.pieces, old.tokenizer.pieces))
        log.info(f"{shared} of the {new.tokenizer.vocab_size} tokens keep their weights from {place}.")


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """By the names that they have without LoRA, which wraps the layers that it adapts."""
    return {
        name.replace(".base_layer", ""): value for name, value in model.state_dict(keep_vars=True).items()
    }
