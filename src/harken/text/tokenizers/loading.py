"""Reads a saved tokenizer. Its files are data: nothing in them is run."""

import hashlib
import json
from pathlib import Path

from harken.errors import HarkenError
from harken.text.tokenizers.base import VOCABULARY_FILE, Tokenizer
from harken.text.tokenizers.character import CharacterTokenizer
from harken.text.tokenizers.pretrained import TOKENIZER_FILE, PretrainedTokenizer
from harken.text.tokenizers.subword import MODEL_FILE, SubwordTokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote into `folder`."""
    path = folder / VOCABULARY_FILE
    try:
        saved = json.loads(_read(path))
    except (ValueError, RecursionError):
        raise _damaged(path, "is not valid JSON") from None
    match saved:
        case {"kind": "character", "pieces": [_, *_] as pieces} if _are_distinct_characters(pieces):
            return CharacterTokenizer(pieces)
        case {"kind": "subword", "sha256": str(digest)}:
            return _load_subwords(folder / MODEL_FILE, digest)
        case {"kind": "pretrained", "sha256": str(digest)}:
            return PretrainedTokenizer(_read_checked(folder / TOKENIZER_FILE, digest).decode())
    raise _damaged(path, "does not hold a kind of tokenizer and its pieces")


def _are_distinct_characters(pieces: list[object]) -> bool:
    return len({piece for piece in pieces if isinstance(piece, str) and len(piece) == 1}) == len(pieces)


def _read_checked(path: Path, digest: str) -> bytes:
    """A model that is cut short can still parse, and would then split text in another way."""
    content = _read(path)
    if hashlib.sha256(content).hexdigest() != digest:
        raise _damaged(path, f"does not match its checksum in {VOCABULARY_FILE}")
    return content


def _load_subwords(path: Path, digest: str) -> Tokenizer:
    model = _read_checked(path, digest)
    try:
        return SubwordTokenizer(model)
    except (RuntimeError, ValueError):
        raise _damaged(path, "is not a SentencePiece model") from None


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise _damaged(path, "is missing")
    if not (content := path.read_bytes()):
        raise _damaged(path, "is empty")
    return content


def _damaged(path: Path, fault: str) -> HarkenError:
    return HarkenError(f"{path}: this tokenizer file {fault}. Copy the whole model folder again.")
