"""The tokenizer that a pretrained decoder came with."""

from harken.errors import HarkenError
from harken.pretrained.source import Pretrained
from harken.text.tokenizers import TokenizerSpec
from harken.text.tokenizers.pretrained import PretrainedTokenizer


def own_tokenizer(source: Pretrained, asked: TokenizerSpec | None) -> PretrainedTokenizer:
    if asked is not None:
        raise HarkenError(
            f"{source.source} can only use its own tokenizer. Leave the tokenizer settings out."
        )
    backend = getattr(source.read("AutoTokenizer"), "backend_tokenizer", None)
    if backend is None:
        raise HarkenError(f"The tokenizer of {source.source} has no tokenizer.json form. Name another model.")
    return PretrainedTokenizer(backend.to_str())
