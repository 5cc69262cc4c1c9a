"""Text to ids and back. Blank, BOS and EOS belong to the models."""

import hashlib
import io
import json
import re
import tempfile
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from harken.errors import HarkenError
from harken.files import naming
from harken.spec import Spec
from harken.text.writing import collapse_spaces

_VOCABULARY_FILE = "vocabulary.json"
_MOST_LISTED = 20
_MODEL_FILES = {"subword": "sentencepiece.model", "pretrained": "tokenizer.json"}

# SentencePiece reserves three characters. Unusual spaces stand in for them, because collapsed text has none.
_ESCAPE = str.maketrans("\u2581\u2585\0", "\u2000\u2001\u2002")
_UNESCAPE = str.maketrans("\u2000\u2001\u2002\u2581", "\u2581\u2585\0 ")
# It also insists on an unknown piece, at its id 0. Ours cannot occur in text, and is hidden from callers.
_UNKNOWN = "<\u2003>"
# These two bound memory. In a script without spaces nearly every sentence is a new, long "word".
_MOST_WORDS = 100_000
_WORD = re.compile(r"\S{1,48}")
_DEFAULT_MERGES = 256


class Tokenizer(ABC):
    """Maps text to ids from 0 to `vocab_size - 1`. Every id stands for text."""

    pieces: list[str]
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
        pieces, ids = self.pieces, list(ids)
        if outside := [index for index in ids if not 0 <= index < len(pieces)]:
            raise ValueError(f"The id {outside[0]} is outside a vocabulary of {len(pieces)} pieces.")
        return collapse_spaces("".join(pieces[index] for index in ids))

    def whole_characters(self, ids: Sequence[int]) -> Iterator[tuple[str, range]]:
        """Each token's text and place. Tokens of bytes that spell a character only together count as one."""
        first = 0
        for stop in range(1, len(ids) + 1):
            text = self.pieces[ids[first]]
            if stop - first > 1:
                text = (" " if text[0].isspace() else "") + self.decode(ids[first:stop])
            if not text.endswith("\ufffd") or stop == len(ids):
                yield text, range(first, stop)
                first = stop


def _write_vocabulary(folder: Path, model: bytes | None = None, **description: Any) -> None:
    """A library's own `model` goes beside it, and its checksum into it."""
    folder.mkdir(parents=True, exist_ok=True)
    if model:
        (folder / _MODEL_FILES[description["kind"]]).write_bytes(model)
        description["sha256"] = hashlib.sha256(model).hexdigest()
    content = json.dumps(description, ensure_ascii=False, indent=1)
    (folder / _VOCABULARY_FILE).write_text(content + "\n", encoding="utf-8")


def _covered(text: str, alphabet: frozenset[str]) -> str:
    if not alphabet.issuperset(text := collapse_spaces(text)):
        raise HarkenError(
            f"The vocabulary lacks {list_characters(set(text) - alphabet)}. Replace such characters with "
            "the normaliser's replacements, or train a new tokenizer on text that has them."
        )
    return text


def list_characters(characters: Iterable[str]) -> str:
    """Characters with their Unicode names, since the troublesome ones are often invisible."""
    ordered = sorted(characters)
    names = [
        f"{character!r} (U+{ord(character):04X} {unicodedata.name(character, 'unnamed')})"
        for character in ordered[:_MOST_LISTED]
    ]
    rest = f" and {len(ordered) - _MOST_LISTED} more" if len(ordered) > _MOST_LISTED else ""
    return ", ".join(names) + rest


class CharacterTokenizer(Tokenizer):
    def __init__(self, characters: Iterable[str]) -> None:
        self.pieces = list(characters)
        self._ids = {character: index for index, character in enumerate(self.pieces)}
        self._alphabet = frozenset(self.pieces)

    def encode(self, text: str) -> list[int]:
        return [self._ids[character] for character in _covered(text, self._alphabet)]

    def save(self, folder: Path) -> None:
        _write_vocabulary(folder, kind="character", pieces=self.pieces)


class SubwordTokenizer(Tokenizer):
    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = SentencePieceProcessor(model_proto=model)
        self.pieces = [piece.translate(_UNESCAPE) for piece in _native_pieces(self._processor)]
        self._alphabet = frozenset(piece for piece in self.pieces if len(piece) == 1)

    def encode(self, text: str) -> list[int]:
        escaped = _covered(text, self._alphabet).translate(_ESCAPE)
        return [index - 1 for index in self._processor.encode(escaped)]

    def save(self, folder: Path) -> None:
        _write_vocabulary(folder, self._model, kind="subword", pieces=self.pieces)


def train_subwords(kind: str, word_counts: Mapping[str, int], vocab_size: int) -> SubwordTokenizer:
    """At most `vocab_size` pieces, among them every character of the words."""
    escaped = {word.translate(_ESCAPE): count for word, count in word_counts.items()}
    if kind == "bpe":
        return SubwordTokenizer(_train("bpe", escaped, vocab_size))
    # Unigram training prunes a list of candidates. SentencePiece's own list misses whole words in a small
    # corpus and takes time in proportion to a large one, so BPE proposes them instead.
    candidates = _native_pieces(SentencePieceProcessor(model_proto=_train("bpe", escaped, 2 * vocab_size)))
    num_words = sum(escaped.values())
    with tempfile.TemporaryDirectory() as folder:
        seeds = Path(folder) / "seeds.tsv"
        lines = (
            f"{piece}\t{max(1, num_words * len(piece) // (rank + 8))}\n"  # A first guess, by Zipf's law.
            for rank, piece in enumerate(candidates)
            if len(piece) > 1
        )
        with naming(seeds):
            seeds.write_bytes("".join(lines).encode())
        return SubwordTokenizer(_train("unigram", escaped, vocab_size, seed_sentencepieces_file=str(seeds)))


def _native_pieces(processor: SentencePieceProcessor) -> list[str]:
    return processor.id_to_piece(list(range(1, len(processor))))


def _train(kind: str, word_counts: Mapping[str, int], vocab_size: int, **options: Any) -> bytes:
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(f"{word}\t{count}" for word, count in sorted(word_counts.items())),
        input_format="tsv",
        model_writer=model,
        model_type=kind,
        vocab_size=vocab_size + 1,
        hard_vocab_limit=False,
        # Coverage is a 32-bit float, which reaches 1 before the rarest characters of a large corpus.
        character_coverage=1.0,
        required_chars="".join(sorted({character for word in word_counts for character in word})),
        normalization_rule_name="identity",
        # Otherwise `don't` and `b52` could never be one piece.
        split_by_unicode_script=False,
        split_by_number=False,
        max_sentencepiece_length=32,
        unk_piece=_UNKNOWN,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,  # The order of floating-point sums would follow the number of threads.
        minloglevel=2,
        **options,
    )
    return model.getvalue()


class MergingTokenizer(Tokenizer):
    """BPE by a list of pieces alone, as in SentencePiece: the pair that makes the earliest piece merges."""

    def __init__(self, pieces: Iterable[str]) -> None:
        from tokenizers.models import BPE

        self.pieces = list(pieces)
        self._model = BPE({piece: index for index, piece in enumerate(self.pieces)}, merges_of(self.pieces))
        self._alphabet = frozenset(piece for piece in self.pieces if len(piece) == 1)

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return type(self), (self.pieces,)

    def encode(self, text: str) -> list[int]:
        words = _covered(text, self._alphabet).split()
        return [token.id for word in words for token in self._model.tokenize(f" {word}")]

    def can_make(self, piece: str) -> bool:
        """A piece is never used if its characters merge in another way first."""
        return [token.value for token in self._model.tokenize(piece)] == [piece]

    def save(self, folder: Path) -> None:
        _write_vocabulary(folder, kind="merging", pieces=self.pieces)


def merges_of(pieces: Sequence[str]) -> list[tuple[str, str]]:
    """Each way to make a piece out of two others, in the order of the pieces."""
    known = set(pieces)
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [pair for pair in halves if known.issuperset(pair)]


def has_word_pieces(pieces: Iterable[str]) -> bool:
    return any(piece.startswith(" ") and piece != " " for piece in pieces)


class PretrainedTokenizer(Tokenizer):
    """A decoder's own `tokenizer.json`. Text that looks like a control token, such as `</s>`, stays text."""

    def __init__(self, description: str) -> None:
        import tokenizers

        self._description = description
        self._inner = tokenizers.Tokenizer.from_str(description)
        self._inner.encode_special_tokens = True
        self._inner.no_truncation()
        self._inner.no_padding()
        # A space in front gives the first word the token that it has elsewhere. Some tokenizers add one.
        self._lead = "" if self._ids("a a")[:1] == self._ids("a a")[-1:] else " "

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._description,)

    @cached_property
    def pieces(self) -> list[str]:  # type: ignore[override]
        """Each as it reads after a word, since some tokenizers drop the space that starts a text."""
        word = self._ids("a")
        texts = self._inner.decode_batch([word, *([*word, index] for index in range(self.vocab_size))])
        return [text.removeprefix(texts[0]) for text in texts[1:]]

    @property
    def vocab_size(self) -> int:
        return self._inner.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        text = collapse_spaces(text)
        return self._ids(self._lead + text) if text else []

    def controls(self) -> dict[int, str]:
        """The special tokens, and those such as Whisper's `<|0.00|>` that are only written like them."""
        added = self._inner.get_added_tokens_decoder().items()
        return {index: token.content for index, token in added if token.special or token.content[:2] == "<|"}

    def encode_plainly(self, text: str) -> list[int]:
        """With no added token at all: some control tokens, such as `<think>`, are not marked as special."""
        return self._without_added_tokens.encode(text, add_special_tokens=False).ids

    @cached_property
    def _without_added_tokens(self) -> Any:
        plain: dict[str, Any] = {"added_tokens": [], "truncation": None, "padding": None}
        return type(self._inner).from_str(json.dumps(json.loads(self._description) | plain))

    def decode(self, ids: Iterable[int]) -> str:
        return collapse_spaces(self._inner.decode(list(ids)))

    def save(self, folder: Path) -> None:
        _write_vocabulary(folder, self._description.encode(), kind="pretrained")

    def _ids(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False).ids


class TokenizerSpec(Spec):
    kind: Literal["character", "bpe", "unigram", "pretrained"] = "bpe"
    """`pretrained` starts from the encoder's own vocabulary. With none, characters if they fit, or BPE."""
    vocab_size: PositiveInt | None = None
    """An upper bound: little text gives fewer pieces. Unset, it is 256 more than the number of characters."""

    def train(self, texts: Iterable[str]) -> Tokenizer:
        """A tokenizer that covers every character of `texts`, which are read once."""
        word_counts, alphabet = _survey(texts)
        self._check(alphabet)
        if self.kind in ("character", "pretrained"):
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
        word_counts.update(_WORD.findall(text))
        if len(word_counts) > 2 * _MOST_WORDS:
            word_counts = _prune(word_counts, alphabet)
    return _prune(word_counts, alphabet), alphabet


def _prune(word_counts: Counter[str], alphabet: set[str]) -> Counter[str]:
    """Forget the rarest words, after adding their characters to `alphabet`."""
    alphabet.update(*word_counts)
    return Counter(dict(word_counts.most_common(_MOST_WORDS)))


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote into `folder`. Its files are data: nothing in them is run."""
    path = folder / _VOCABULARY_FILE
    try:
        saved = json.loads(_read(path))
    except (ValueError, RecursionError):
        raise _damaged(path, "is not valid JSON") from None
    match saved:
        case {"kind": "character", "pieces": [_, *_] as pieces} if _are_distinct_characters(pieces):
            return CharacterTokenizer(pieces)
        case {"kind": "merging", "pieces": [_, *_] as pieces} if _are_distinct_texts(pieces):
            return MergingTokenizer(pieces)
        case {"kind": "subword" | "pretrained" as kind, "sha256": str(digest)}:
            # A model that is cut short can still parse, and would then split text in another way.
            if hashlib.sha256(model := _read(path := folder / _MODEL_FILES[kind])).hexdigest() != digest:
                raise _damaged(path, f"does not match its checksum in {_VOCABULARY_FILE}")
            if kind == "pretrained":
                return PretrainedTokenizer(model.decode())
            try:
                return SubwordTokenizer(model)
            except (RuntimeError, ValueError):
                raise _damaged(path, "is not a SentencePiece model") from None
    raise _damaged(path, "does not hold a kind of tokenizer and its pieces")


def _are_distinct_characters(pieces: list[object]) -> bool:
    return len({piece for piece in pieces if isinstance(piece, str) and len(piece) == 1}) == len(pieces)


def _are_distinct_texts(pieces: list[object]) -> bool:
    return len({piece for piece in pieces if isinstance(piece, str) and piece}) == len(pieces)


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise _damaged(path, "is missing")
    if not (content := path.read_bytes()):
        raise _damaged(path, "is empty")
    return content


def _damaged(path: Path, fault: str) -> HarkenError:
    return HarkenError(f"{path}: this tokenizer file {fault}. Copy the whole model folder again.")
