"""Reads the vocabulary and the output layer of a model that was fine-tuned with CTC."""

from typing import Any

from harken.nn.vocabulary import Head
from harken.pretrained.source import Pretrained


def read_pieces(source: Pretrained) -> dict[int, str]:
    """The text of each class but the blank, by id."""
    config, tokenizer = source.read("AutoConfig"), source.read("AutoTokenizer")
    space = getattr(tokenizer, "word_delimiter_token", None)
    lower = getattr(tokenizer, "do_lower_case", False)
    return {
        index: " " if token == space else token.lower() if lower else token
        for token, index in sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1])
        if index < config.vocab_size and index != tokenizer.pad_token_id
    }


def read_head(source: Pretrained, model: Any) -> Head:
    pieces = read_pieces(source)
    rows = [
        *pieces,
        source.read("AutoTokenizer").pad_token_id,
    ]  # transformers decodes with that as the blank.
    return Head(list(pieces.values()), model.lm_head.weight.detach()[rows], model.lm_head.bias.detach()[rows])
