"""The tokenizer contract."""

import json
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from harken.errors import HarkenError
from harken.text.writing import collapse_spaces

VOCABULARY_FILE = "vocabulary.json"
_MOST_LISTED = 20


class Tokenizer(ABC):
    """Maps text to ids from 0 to `vocab_size - 1`. Every id stands for text."""

    @property
    @abstractmethod
    def pieces(self) -> list[str]:
        """The text of each id. A piece that starts with a space starts a word."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of `text`. A character outside the vocabulary is a `HarkenError`."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the files that `load_tokenizer` reads into `folder`, beside whatever it holds."""

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of any sequence of ids, with single spaces between words."""
        pieces = self.pieces
        parts = []
        for index in ids:
            if not 0 <= index < len(pieces):
                raise ValueError(f"The id {index} is outside a vocabulary of {len(pieces)} pieces.")
            parts.append(pieces[index])
        return collapse_spaces("".join(parts))


def write_vocabulary(folder: Path, kind: str, pieces: list[str], **details: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    content = json.dumps({"kind": kind, **details, "pieces": pieces}, ensure_ascii=False, indent=1)
    (folder / VOCABULARY_FILE).write_text(content + "\n", encoding="utf-8")


def require_covered(text: str, alphabet: frozenset[str]) -> None:
    if not alphabet.issuperset(text):
        raise HarkenError(
            f"The vocabulary lacks {list_characters(set(text) - alphabet)}. Replace such characters with "
            "the normaliser's replacements, or train a new tokenizer on text that has them."
        )


def list_characters(characters: Iterable[str]) -> str:
    """Characters with their Unicode names, since the troublesome ones are often invisible."""
    ordered = sorted(characters)
    names = [
        f"{character!r} (U+{ord(character):04X} {unicodedata.name(character, 'unnamed')})"
        for character in ordered[:_MOST_LISTED]
    ]
    rest = f" and {len(ordered) - _MOST_LISTED} more" if len(ordered) > _MOST_LISTED else ""
    return ", ".join(names) + rest
