"""One id for each character."""

from collections.abc import Iterable
from pathlib import Path

from harken.text.tokenizers.base import Tokenizer, require_covered, write_vocabulary
from harken.text.writing import collapse_spaces


class CharacterTokenizer(Tokenizer):
    def __init__(self, characters: Iterable[str]) -> None:
        self._pieces = list(characters)
        self._ids = {character: index for index, character in enumerate(self._pieces)}
        self._alphabet = frozenset(self._pieces)

    @property
    def pieces(self) -> list[str]:
        return self._pieces

    def encode(self, text: str) -> list[int]:
        text = collapse_spaces(text)
        require_covered(text, self._alphabet)
        return [self._ids[character] for character in text]

    def save(self, folder: Path) -> None:
        write_vocabulary(folder, "character", self._pieces)
