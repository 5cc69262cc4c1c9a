"""Text to ids and back. Blank, BOS and EOS belong to the models."""

from harken.text.tokenizers.base import Tokenizer
from harken.text.tokenizers.loading import load_tokenizer
from harken.text.tokenizers.spec import TokenizerSpec

__all__ = ["Tokenizer", "TokenizerSpec", "load_tokenizer"]
