"""BPE and unigram pieces, on SentencePiece."""

import hashlib
import io
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from harken.text.tokenizers.base import Tokenizer, require_covered, write_vocabulary
from harken.text.writing import collapse_spaces

MODEL_FILE = "sentencepiece.model"

# SentencePiece reserves three characters. Unusual spaces stand in for them, because collapsed text has none.
_ESCAPE = str.maketrans("\u2581\u2585\0", "\u2000\u2001\u2002")
_UNESCAPE = str.maketrans("\u2000\u2001\u2002\u2581", "\u2581\u2585\0 ")
# It also insists on an unknown piece, at its id 0. Ours cannot occur in text, and is hidden from callers.
_UNKNOWN = "<\u2003>"


class SubwordTokenizer(Tokenizer):
    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = SentencePieceProcessor(model_proto=model)
        self._pieces = [piece.translate(_UNESCAPE) for piece in _native_pieces(self._processor)]
        self._alphabet = frozenset(piece for piece in self._pieces if len(piece) == 1)

    @property
    def pieces(self) -> list[str]:
        return self._pieces

    def encode(self, text: str) -> list[int]:
        text = collapse_spaces(text)
        require_covered(text, self._alphabet)
        return [index - 1 for index in self._processor.encode(text.translate(_ESCAPE))]

    def save(self, folder: Path) -> None:
        write_vocabulary(folder, "subword", self._pieces, sha256=hashlib.sha256(self._model).hexdigest())
        (folder / MODEL_FILE).write_bytes(self._model)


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
