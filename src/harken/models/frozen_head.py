"""The CTC head that comes with SLAM-ASR's encoder."""

import logging
from collections.abc import Iterable, Sequence

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn
from torch.nn import functional

from harken.decoding.cross_check import Heard, letters_of
from harken.encoders.base import Encoder, Head
from harken.nn.losses import frames_needed, negative_log_likelihood
from harken.sequences import Padded
from harken.text.tokenizers import CharacterTokenizer, MergingTokenizer, Tokenizer, has_word_pieces

log = logging.getLogger(__name__)

_TRIAL_LETTERS = 300
_FOREIGN_ERROR_RATE = 0.35


class FrozenHead(nn.Module):
    """The blank is its last class."""

    weight: Tensor
    bias: Tensor

    def __init__(self, head: Head, is_stored: bool) -> None:
        """One that the encoder's source supplies is not stored."""
        super().__init__()
        # An LLM seldom meets text in capitals.
        self.pieces = [p.lower() for p in head.pieces] if "".join(head.pieces).isupper() else head.pieces
        self.register_buffer("weight", head.weight.detach().float(), persistent=is_stored)
        self.register_buffer("bias", head.bias.detach().float(), persistent=is_stored)
        self._speller: Tokenizer | None = None

    def forward(self, frames: Padded) -> Padded:
        with torch.autocast(frames.device.type, enabled=False):
            logits = functional.linear(frames.grid().float(), self.weight.float(), self.bias.float())
        return frames.with_data(logits.log_softmax(-1))

    def loss(self, log_probs: Padded, texts: Sequence[str]) -> Tensor:
        """Keeps an encoder that trains in step with this head. A row with too few frames adds nothing."""
        targets = [self._spell(text) for text in texts]
        lengths = log_probs.lengths.tolist()
        if not (rows := [row for row, ids in enumerate(targets) if frames_needed(ids) <= lengths[row]]):
            return 0 * log_probs.data.sum()
        labels = Padded.from_rows([torch.tensor(targets[row], dtype=torch.int64) for row in rows])
        return negative_log_likelihood(log_probs.select(rows), labels, len(self.pieces))

    @torch.no_grad()
    def warn_if_foreign(self, encoder: Encoder, examples: Iterable[tuple[Tensor, str]]) -> None:
        """Listens to a few clips. An alphabet would not tell Dutch or Swahili from English."""
        errors = total = 0
        for clip, text in examples:
            (log_probs,) = self(encoder(Padded.from_rows([clip]))).rows()
            said = letters_of(text)
            errors += Levenshtein.distance(said, letters_of(Heard.of(log_probs.numpy(), self.pieces).text))
            if (total := total + len(said)) >= _TRIAL_LETTERS:
                break
        if total and errors > _FOREIGN_ERROR_RATE * total:
            log.warning(
                f"The LLM reads the encoder's CTC head, which makes {errors} errors in {total} letters of "
                "the training speech. If it does not know this language, train it with recipe=finetune_ctc "
                "and name that run with encoder=, or take an encoder with no head, as in encoder=whisper."
            )

    def _spell(self, text: str) -> list[int]:
        if self._speller is None:
            by_piece = has_word_pieces(self.pieces)
            self._speller = (MergingTokenizer if by_piece else CharacterTokenizer)(self.pieces)
        letters = set(self._speller.pieces)
        cased = (letter if letter in letters else letter.lower() for letter in text)
        return self._speller.encode("".join(letter for letter in cased if letter in letters))
