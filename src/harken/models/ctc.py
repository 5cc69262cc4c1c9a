"""An encoder with a CTC head."""

from collections.abc import Sequence

import torch
from torch import nn

from harken.batch import Batch
from harken.decoding.ctc_greedy import ctc_greedy
from harken.decoding.hypothesis import Hypothesis
from harken.encoders import Encoder
from harken.models.base import MODELS, Loss, Model, ModelSpec, Rejection
from harken.nn.ctc import ctc_loss, frames_needed
from harken.sequences import Padded
from harken.text.tokenizers import Tokenizer


@MODELS.register
class CtcSpec(ModelSpec):
    kind: str = "ctc"

    def build(self, encoder: Encoder, tokenizer: Tokenizer) -> "CtcModel":
        return CtcModel(encoder, tokenizer.vocab_size)


class CtcModel(Model):
    def __init__(self, encoder: Encoder, vocab_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(encoder.output_dim, vocab_size + 1)
        self._blank = vocab_size  # Last, so that a token's id is also its class.

    def log_probs(self, inputs: Padded, seeds: Sequence[int] | None = None) -> Padded:
        frames = self.encoder(inputs, seeds)
        return frames.with_data(self.head(frames.grid()).float().log_softmax(-1))

    def forward(self, batch: Batch) -> Loss:
        total = ctc_loss(self.log_probs(batch.inputs, batch.seeds), batch.targets, self._blank, batch.ids)
        return Loss(total, int(batch.targets.lengths.sum()), {"ctc": total.detach()})

    def decode(self, inputs: Padded) -> list[Hypothesis]:
        return ctc_greedy(self.log_probs(inputs), self._blank)

    def reject_reason(self, num_samples: int, tokens: Sequence[int]) -> Rejection | None:
        seconds, limit = num_samples / self.encoder.sample_rate, self.encoder.max_samples
        if limit is not None and num_samples > limit:
            most = limit / self.encoder.sample_rate
            return Rejection(
                "too_long", f"The encoder takes {most:g} s at most, not {seconds:.2f}. Split the clip."
            )
        num_frames = int(self.encoder.output_lengths(torch.tensor([num_samples])))
        if num_frames == 0:
            return Rejection(
                "too_short", f"{seconds:.3f} s of audio give the model no frame. Remove the row."
            )
        if (needed := frames_needed(tokens)) > num_frames:
            return Rejection(
                "text_too_long",
                f"The text needs {needed} frames, but {seconds:.2f} s of audio give {num_frames}. Check that "
                "the two belong together, lower encoder.subsampling.factor, or raise tokenizer.vocab_size.",
            )
        return None

    def vocabulary_layers(self) -> list[nn.Module]:
        return [self.head]
