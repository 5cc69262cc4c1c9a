"""An encoder with a CTC head."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch import nn

from harken.batch import Batch, Languages
from harken.decoding.ctc_beam import decode_ctc
from harken.decoding.hypothesis import NBest
from harken.decoding.search import CTC_SETTINGS, Search
from harken.encoders import Encoder, EncoderSpec
from harken.errors import HarkenError
from harken.models.base import MODELS, Loss, Model, ModelSpec, Rejection
from harken.models.ctc_vocabulary import HeadChoice, keep_or_replace
from harken.nn.ctc import ctc_loss, frames_needed
from harken.nn.vocabulary import copy_rows
from harken.sequences import Padded
from harken.text.tokenizers import Tokenizer, TokenizerSpec


@MODELS.register
class CtcSpec(ModelSpec):
    kind: str = "ctc"
    head: HeadChoice = "auto"
    """What becomes of the head that a pretrained encoder came with."""
    has_first_stage: ClassVar[bool] = True

    def make_tokenizer(
        self, spec: TokenizerSpec | None, encoder: EncoderSpec, texts: Iterable[str]
    ) -> Tokenizer:
        trained, pieces = super().make_tokenizer(spec, encoder, texts), encoder.head_pieces()
        by_character = spec is not None and spec.kind == "character"
        if self.head == "keep" and not (pieces and by_character):
            raise HarkenError(
                "model.head=keep needs an encoder that was fine-tuned with CTC, and tokenizer=character. "
                "Set those, or model.head=new."
            )
        if pieces and by_character and self.head != "new":
            return keep_or_replace(pieces, trained, self.head)
        return trained

    def build(self, encoder: Encoder, tokenizer: Tokenizer) -> "CtcModel":
        model = CtcModel(encoder, tokenizer.pieces)
        if old := encoder.head:
            copy_rows(model.head.weight, tokenizer.pieces, old.weight, old.pieces)
            copy_rows(model.head.bias, tokenizer.pieces, old.bias, old.pieces)
        return model


class CtcModel(Model):
    """In the first stage only the head learns, so that its noise does not wear down a pretrained encoder."""

    ctc_alone = True

    def __init__(self, encoder: Encoder, pieces: Sequence[str]) -> None:
        super().__init__(encoder)
        self.head = CtcHead(encoder.output_dim, pieces)

    def ctc_log_probs(self, inputs: Padded) -> Padded:
        return self.head.log_probs(self.encoder(inputs))

    def forward(self, batch: Batch) -> Loss:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.in_first_stage):
            frames = self.encode(batch)
        return self.head.loss(frames, batch)

    def complete(self, search: Search) -> Search:
        search.require_only("a CTC model", ["ctc"], CTC_SETTINGS)
        return search.over(Search(method="ctc"))

    def search(self, inputs: Padded, search: Search, languages: Languages) -> list[NBest]:
        return decode_ctc(self.ctc_log_probs(inputs), search, self.head.pieces)

    def reject_reason(self, num_samples: int, tokens: Sequence[int]) -> Rejection | None:
        num_frames = int(self.encoder.output_lengths(torch.tensor([num_samples])))
        by_audio = self.reject_audio(num_samples, num_frames, self.max_samples)
        return by_audio or self.head.reject_text(tokens, num_frames)

    def vocabulary_layers(self) -> list[nn.Module]:
        return [self.head]


class CtcHead(nn.Linear):
    """The blank is the last class, so that a token's id is also its class."""

    def __init__(self, dim: int, pieces: Sequence[str]) -> None:
        super().__init__(dim, len(pieces) + 1)
        self.pieces = pieces

    def log_probs(self, frames: Padded) -> Padded:
        return frames.with_data(self(frames.grid()).float().log_softmax(-1))

    def loss(self, frames: Padded, batch: Batch) -> Loss:
        log_probs, blank = self.log_probs(frames), len(self.pieces)
        total = ctc_loss(log_probs, batch.targets, blank, batch.ids)
        blanks = torch.stack([(log_probs.data.argmax(-1) == blank) & frames.mask, frames.mask]).sum((1, 2))
        return Loss(total, int(batch.targets.lengths.sum()), {"ctc": total.detach()}, blanks)

    @staticmethod
    def reject_text(tokens: Sequence[int], num_frames: int) -> Rejection | None:
        if (needed := frames_needed(tokens)) <= num_frames:
            return None
        return Rejection(
            "text_too_long",
            f"The text needs {needed} frames, but the audio gives {num_frames}. Check that the two belong "
            "together, use fewer tokens with tokenizer=bpe and a higher tokenizer.vocab_size, or, "
            "from scratch, lower encoder.subsampling.factor.",
        )
