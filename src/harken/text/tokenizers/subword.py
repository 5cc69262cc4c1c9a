"""BPE and unigram pieces, on SentencePiece."""

import io
from collections.abc import Mapping
from pathlib import Path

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
        pieces = self._processor.id_to_piece(list(range(1, len(self._processor))))
        self._pieces = [piece.translate(_UNESCAPE) for piece in pieces]
        self._alphabet = frozenset(piece for piece in self._pieces if len(piece) == 1)

    @property
    def pieces(self) -> list[str]:
        return self._pieces

    def encode(self, text: str) -> list[int]:
        text = collapse_spaces(text)
        require_covered(text, self._alphabet)
        return [index - 1 for index in self._processor.encode(text.translate(_ESCAPE))]

    def save(self, folder: Path) -> None:
        write_vocabulary(folder, "subword", self._pieces)
        (folder / MODEL_FILE).write_bytes(self._model)


def train_subwords(kind: str, word_counts: Mapping[str, int], vocab_size: int) -> SubwordTokenizer:
    """At most `vocab_size` pieces, among them every character of the words."""
    escaped = {word.translate(_ESCAPE): count for word, count in word_counts.items()}
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(f"{word}\t{count}" for word, count in sorted(escaped.items())),
        input_format="tsv",
        model_writer=model,
        model_type=kind,
        vocab_size=vocab_size + 1,
        hard_vocab_limit=False,
        # Coverage is a 32-bit float, which reaches 1 before the rarest characters of a large corpus.
        character_coverage=1.0,
        required_chars="".join(sorted({character for word in escaped for character in word})),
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
    )
    return SubwordTokenizer(model.getvalue())
