"""A tokenizer's settings, and its training."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from pydantic import PositiveInt

from harken.errors import HarkenError
from harken.spec import Spec
from harken.text.tokenizers.base import Tokenizer, list_characters
from harken.text.tokenizers.character import CharacterTokenizer
from harken.text.tokenizers.subword import train_subwords

# These two bound memory. In a script without spaces nearly every sentence is a new, long "word".
_MOST_WORDS = 100_000
_LONGEST_WORD = 48
_DEFAULT_MERGES = 256


class TokenizerSpec(Spec):
    kind: Literal["character", "bpe", "unigram"] = "bpe"
    vocab_size: PositiveInt | None = None
    """An upper bound: little text gives fewer pieces. Unset, it is 256 more than the number of characters."""

    def train(self, texts: Iterable[str]) -> Tokenizer:
        """A tokenizer that covers every character of `texts`, which are read once."""
        word_counts, alphabet = _survey(texts)
        self._check(alphabet)
        if self.kind == "character":
            return CharacterTokenizer(sorted(alphabet))
        uncounted = alphabet.difference(" ", *word_counts)
        word_counts.update(uncounted)
        return train_subwords(self.kind, word_counts, self.vocab_size or len(alphabet) + _DEFAULT_MERGES)

    def _check(self, alphabet: set[str]) -> None:
        if alphabet == {" "}:
            raise HarkenError(
                "Every training transcript is empty, so there is no text to train a tokenizer on. "
                "Check the corpus's text field, and that the normaliser leaves something of it."
            )
        if halves := [character for character in alphabet if "\ud800" <= character <= "\udfff"]:
            raise HarkenError(
                f"The training text holds {list_characters(halves)}: half of a UTF-16 pair is no character. "
                "Save the transcripts again as UTF-8."
            )
        if self.vocab_size is not None and self.vocab_size < len(alphabet):
            raise HarkenError(
                f"The tokenizer's vocab_size is {self.vocab_size}, but the training text has {len(alphabet)} "
                f"different characters, counting the space, and each needs a piece. "
                f"Set vocab_size to at least {len(alphabet)}."
            )


def _survey(texts: Iterable[str]) -> tuple[Counter[str], set[str]]:
    """The counts of the commonest words, and all the characters."""
    word_counts: Counter[str] = Counter()
    alphabet = {" "}
    for text in texts:
        words = text.split()
        if words and max(map(len, words)) > _LONGEST_WORD:
            words = [
                word[start : start + _LONGEST_WORD]
                for word in words
                for start in range(0, len(word), _LONGEST_WORD)
            ]
        word_counts.update(words)
        if len(word_counts) > 2 * _MOST_WORDS:
            word_counts = _prune(word_counts, alphabet)
    return _prune(word_counts, alphabet), alphabet


def _prune(word_counts: Counter[str], alphabet: set[str]) -> Counter[str]:
    """Forget the rarest words, after adding their characters to `alphabet`."""
    alphabet.update(*word_counts)
    return Counter(dict(word_counts.most_common(_MOST_WORDS)))
