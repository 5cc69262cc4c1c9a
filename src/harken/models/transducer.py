"""An encoder with a predictor and a joiner: RNN-T, or with durations TDT. It may have a CTC head too."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from harken.batch import Batch, Languages
from harken.decoding.methods import CtcOutput
from harken.decoding.search import Search
from harken.decoding.transducer import LiveTransducerSearch, TransducerOutput
from harken.encoders import Encoder
from harken.errors import HarkenError
from harken.models.base import MODELS, Loss, Model, ModelSpec, OutputCap, Rejection, SpeechFacts
from harken.models.ctc import CtcHead
from harken.nn.losses import require_ids_below, with_end
from harken.nn.transducer import Joiner, Lattice, PredictorSpec, SimpleJoiner, band_widths
from harken.sequences import Packed, Padded, to_device
from harken.text.tokenizers import Tokenizer

_ARC_COST = 250  # Roughly: the weights of an encoder that take as much time and memory as one arc does.


@MODELS.register
class TransducerSpec(ModelSpec):
    kind: str = "transducer"
    predictor: PredictorSpec = PredictorSpec()
    joiner_dim: PositiveInt = 320
    durations: tuple[int, ...] = ()
    """The numbers of frames that a token or a blank may take, in TDT. With none, the model is an RNN-T.

    With 1 alone it is a monotonic RNN-T, which writes a token or a blank for each frame.
    """
    sigma: NonNegativeFloat = 0.0
    """TDT's cost for each step of a path in training, which favours long durations."""
    loss: Literal["exact", "pruned"] = "exact"
    prune_range: int = Field(5, ge=2)
    """The positions in the text that the pruned loss keeps for each frame."""
    simple_weight: PositiveFloat = 0.5
    """Of the simple joiner's loss, beside the pruned one."""
    ctc_weight: float = Field(0.0, ge=0, lt=1)
    """CTC's share of the loss. At 0 there is no CTC head."""
    max_symbols_per_frame: PositiveInt = 10
    search: Search = Search()
    """How the model decodes unless it is told otherwise."""
    has_first_stage: ClassVar[bool] = True

    @model_validator(mode="after")
    def _check_durations(self) -> Self:
        rises = all(shorter < longer for shorter, longer in pairwise(self.durations))
        if self.durations not in ((), (1,)) and not (self.durations[:2] == (0, 1) and rises):
            raise ValueError(
                "durations must start with 0 and 1, so that every text fits, and then rise. "
                "Use [0,1,2,3,4] for TDT, [] for RNN-T, or [1] for one token a frame."
            )
        if self.sigma and len(self.durations) < 2:
            raise ValueError("sigma has no effect on an RNN-T. Set it to 0, or set durations=[0,1,2,3,4].")
        return self

    @property
    def is_monotonic(self) -> bool:
        return self.durations == (1,)

    def build(self, encoder: Encoder, tokenizer: Tokenizer) -> "TransducerModel":
        return TransducerModel(encoder, tokenizer.pieces, self)


class TransducerModel(Model):
    """In the first stage the encoder rests, so that the noise of new layers does not wear it down."""

    known_token_rate = 0.0
    """Tokens a second that it could write before this training, which its cap must still allow."""

    def __init__(self, encoder: Encoder, pieces: Sequence[str], spec: TransducerSpec) -> None:
        super().__init__(encoder)
        self.spec, self.pieces = spec, pieces
        dims, vocab_size = (encoder.output_dim, spec.predictor.dim), len(pieces)
        self.predictor = spec.predictor.build(vocab_size)
        self.joiner = Joiner(*dims, spec.joiner_dim, vocab_size, spec.durations)
        self.simple_joiner = (
            SimpleJoiner(*dims, vocab_size, spec.is_monotonic) if spec.loss == "pruned" else None
        )
        self.head = CtcHead(encoder.output_dim, pieces) if spec.ctc_weight else None
        # Until the model has seen training speech, only the limit for each frame holds.
        self.cap = OutputCap(spec.max_symbols_per_frame / encoder.frame_seconds)
        self.heads = ("transducer", *(["ctc"] if self.head else []))
        self.search_defaults = spec.search

    def observe(self, facts: SpeechFacts) -> None:
        super().observe(facts)
        self.cap.fit(max(facts.top_token_rate, self.known_token_rate))

    def forward(self, batch: Batch) -> Loss:
        require_ids_below(len(self.pieces), batch.targets, batch.ids)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.in_first_stage):
            frames = self.encode(batch)
        if empty := [name for name, length in zip(batch.ids, frames.lengths, strict=True) if not length]:
            raise HarkenError(f"Utterance '{empty[0]}' is too short to give a frame. Leave it out.")
        losses = self.transducer_losses(frames, batch.targets)
        parts = {name: (1 - self.spec.ctc_weight) * rows.sum() for name, rows in losses.items()}
        if ctc := self.head and self.head.loss(self.head.log_probs(frames), batch):
            parts["ctc"] = self.spec.ctc_weight * ctc.sum
        count = int(batch.targets.lengths.sum()) + len(frames)
        detached = {name: part.detach() for name, part in parts.items()}
        return Loss(torch.stack(list(parts.values())).sum(), count, detached, ctc.blanks if ctc else None)

    def transducer_losses(self, encoded: Padded, targets: Padded) -> dict[str, Tensor]:
        """Each row's loss under the joiner, and under any simple joiner. `targets` are on the host."""
        frames, device, losses = encoded.pack(), encoded.device, {}
        predictions = self.predictor(Padded(to_device(targets.data, device), targets.lengths)).pack()
        labels = Packed(to_device(with_end(targets.rows(), self.joiner.blank), device), predictions.lengths)
        if self.simple_joiner:
            simple, lattice = self.simple_joiner(frames, predictions, labels, self.spec.prune_range)
            losses["simple"] = self.spec.simple_weight * simple
        else:
            lattice = Lattice(frames, labels)
        scores = self.joiner.scores(frames.data, predictions.data, lattice)
        if self.spec.sigma:
            scores = torch.cat([scores[:, :2] - self.spec.sigma, scores[:, 2:]], 1)
        return {"transducer": lattice.losses(scores, self.spec.durations)[0]} | losses

    def ctc_log_probs(self, inputs: Padded) -> Padded:
        return self.head.log_probs(self.encoder(inputs)) if self.head else super().ctc_log_probs(inputs)

    def outputs(self, inputs: Padded, search: Search, languages: Languages) -> dict[str, Any]:
        frames = self.encoder(inputs)
        projected = frames.with_data(self.joiner.frame_projection(frames.grid()))
        own = self._output(projected, inputs.lengths / self.encoder.sample_rate)
        ctc = {"ctc": CtcOutput(self.head.log_probs(frames), self.pieces)} if self.head else {}
        return {"transducer": own, **ctc}

    def live_search(self, search: Search) -> LiveTransducerSearch:
        """It takes frames as the joiner projects them."""

        def output_for(frames: Tensor) -> TransducerOutput:
            row = Padded(frames[None], torch.tensor([len(frames)]))
            return self._output(row, row.lengths * self.encoder.frame_seconds)

        return LiveTransducerSearch(search, output_for, self.joiner.output.weight.new_zeros(0))

    def _output(self, projected: Padded, seconds: Tensor) -> TransducerOutput:
        limits = self.cap(seconds).tolist(), self.spec.max_symbols_per_frame
        return TransducerOutput(projected, self.predictor, self.joiner, self.pieces, *limits)

    def reject_reason(self, num_samples: int, tokens: Sequence[int]) -> Rejection | None:
        num_frames = int(self.encoder.output_lengths(torch.tensor([num_samples])))
        if by_audio := self.reject_audio(num_samples, num_frames, self.max_samples):
            return by_audio
        if self.spec.is_monotonic and len(tokens) >= num_frames:  # A path ends with a blank.
            return Rejection(
                "text_too_long",
                f"The text needs {len(tokens) + 1} frames, but the audio gives {num_frames}. Check that the "
                "two belong together, raise tokenizer.vocab_size, or lower encoder.subsampling.factor.",
            )
        if self.head:
            return self.head.reject_text(tokens, num_frames)
        if len(tokens) > (most := num_frames * self.spec.max_symbols_per_frame):
            return Rejection(
                "text_too_long",
                f"The text has {len(tokens)} tokens, but the model writes at most {most} in this audio. "
                "Check that the two belong together, or, in recipe=transducer, raise "
                "model.max_symbols_per_frame.",
            )
        return None

    def loss_seconds(self, seconds: np.ndarray, num_tokens: np.ndarray) -> np.ndarray:
        """The joiner's products and the lattice's arcs, over the encoder's work for a second."""
        frames = torch.from_numpy(seconds / self.encoder.frame_seconds)
        tokens = torch.tensor(num_tokens, dtype=torch.int64)
        widths, arcs_per_node = tokens + 1, 2 * (max(self.spec.durations, default=0) + 1)
        if self.simple_joiner:
            widths, arcs_per_node = band_widths(frames, tokens, self.spec.prune_range), arcs_per_node + 2
        work = frames * widths * self.joiner.output.weight.numel()
        work += (frames + tokens) * (tokens + 1) * arcs_per_node * _ARC_COST
        frame_work = max(1, sum(weight.numel() for weight in self.encoder.parameters()))
        return (work / frame_work * self.encoder.frame_seconds).float().numpy()

    def vocabulary_layers(self) -> list[nn.Module]:
        layers = self.predictor.embedding, self.joiner.output, self.simple_joiner, self.head
        return [layer for layer in layers if layer]
