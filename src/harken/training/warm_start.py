"""What a run takes over from a saved model: its vocabulary and its weights."""

import logging
from pathlib import Path

from torch import Tensor, nn

from harken.config.experiment import Experiment
from harken.data.corpus import Corpus
from harken.errors import HarkenError
from harken.inference.model_folder import SavedModel, describe, find_model_folder, read_weights
from harken.models import Model
from harken.models.slam import SlamSpec
from harken.models.vocabulary import keep_or_extend, keep_or_replace
from harken.nn.weights import copy_rows, fingerprint, is_adapter, origin, overwrite, plain_name, shared_rows
from harken.text.tokenizers import (
    CharacterTokenizer,
    MergingTokenizer,
    PretrainedTokenizer,
    Tokenizer,
    TokenizerSpec,
    list_characters,
)

log = logging.getLogger(__name__)


def inherit_tokenizer(experiment: Experiment, trained: Tokenizer, corpus: Corpus) -> Tokenizer:
    """That of `init_from`, where it is wanted and covers the text of `corpus`, which gave `trained`."""
    if not (experiment.init_from and experiment.keep_vocabulary and experiment.tokenizer):
        return trained
    saved = describe(experiment.init_from)[1]
    if isinstance(saved, CharacterTokenizer):
        return keep_or_replace(saved.pieces, trained, "auto")
    if isinstance(saved, PretrainedTokenizer):
        return trained
    texts = map(experiment.data.normalizer, corpus.texts())
    if isinstance(saved, MergingTokenizer):
        return keep_or_extend(saved.pieces, TokenizerSpec(kind="bpe").train(texts), "auto")
    # `trained` may be a pretrained head's, with characters that the text lacks.
    if uncovered := set(TokenizerSpec(kind="character").train(texts).pieces).difference(saved.pieces):
        log.info(f"The vocabulary of init_from lacks {list_characters(uncovered)}, so a new one is trained.")
        return trained
    return saved


def inherit_weights(experiment: Experiment, new: SavedModel) -> None:
    """A model from the hub has nothing to copy: its settings name its weights."""
    if folder := experiment.init_from and find_model_folder(experiment.init_from):
        _copy(folder, new, f"init_from={experiment.init_from}", prefix="")
    if folder := experiment.encoder_from and find_model_folder(experiment.encoder_from):
        _copy(folder, new, f"encoder={experiment.encoder_from}", prefix="encoder.")
        if isinstance(spec := experiment.model, SlamSpec) and spec.uses_head and spec.head_pieces:
            _copy(folder, new, f"encoder={experiment.encoder_from}", prefix="head.")


def _copy(folder: Path, new: SavedModel, place: str, prefix: str) -> None:
    (architecture, tokenizer), (stored, base) = describe(folder), read_weights(folder, new.model)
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
    by_piece = isinstance(tokenizer, MergingTokenizer)
    pairs = [(name, targets[name], value) for name, value in stored.items() if name in targets]
    for name, target, value in pairs:
        if id(target) in per_token and _beside(new.tokenizer, target) == _beside(tokenizer, value):
            copy_rows(target, new.tokenizer.pieces, value, tokenizer.pieces, by_piece)
        elif id(target) not in per_token and target.shape == value.shape:
            overwrite(target, value)
        else:
            raise HarkenError(
                f"{place}: its {name} is {tuple(value.shape)}, and this run's is {tuple(target.shape)}. "
                "Leave out the settings that change the model's shape."
            )
    if any(id(target) in per_token for _, target, _ in pairs) and new.tokenizer.pieces != tokenizer.pieces:
        shared = len(shared_rows(new.tokenizer.pieces, tokenizer.pieces))
        log.info(f"{shared} of the {new.tokenizer.vocab_size} tokens keep their weights from {place}.")


def _beside(tokenizer: Tokenizer, weight: Tensor) -> tuple[int, ...]:
    """The shape of the rows that follow those of the tokens, such as a blank and durations."""
    return len(weight) - tokenizer.vocab_size, *weight.shape[1:]


def is_all_loaded(model: nn.Module) -> bool:
    """Whether the model can be expected to write text before any training. New adapters change nothing."""
    return all(origin(weight) != "new" or is_adapter(name) for name, weight in model.named_parameters())


def is_adapting(model: Model) -> bool:
    return model.starts_close or is_all_loaded(model)


def require_no_frozen_noise(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if origin(weight) == "new" and not weight.requires_grad and not is_adapter(name):
            raise HarkenError(
                f"{name} would start at random and never train. Name a trained encoder with encoder=NAME, "
                "or set encoder.frozen=false."
            )
