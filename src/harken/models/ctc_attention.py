"""An encoder with a CTC head and a Transformer decoder, trained and searched together."""

from collections.abc import Sequence
from typing import cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from harken.batch import Batch, Languages
from harken.decoding.alignment import with_spans
from harken.decoding.attention import AttentionScorer, rescore
from harken.decoding.beam import Mixture, beam_search
from harken.decoding.ctc_beam import ctc_search
from harken.decoding.ctc_prefix import CtcPrefixScorer
from harken.decoding.hypothesis import NBest
from harken.decoding.search import CTC_SETTINGS, Method, Search
from harken.encoders import Encoder
from harken.errors import HarkenError
from harken.models.base import MODELS, Loss, Model, ModelSpec, Rejection, SpeechFacts
from harken.models.ctc import CtcHead
from harken.models.output_cap import OutputCap
from harken.nn.cross_entropy import cross_entropy, require_ids_below, with_end
from harken.nn.decoder import Decoder, DecoderSpec
from harken.sequences import Padded
from harken.text.tokenizers import Tokenizer


@MODELS.register
class CtcAttentionSpec(ModelSpec):
    kind: str = "ctc_attention"
    decoder: DecoderSpec = DecoderSpec()
    ctc_weight: float = Field(0.3, ge=0, le=1)
    """CTC's share of the loss. At 0 there is no CTC head, and at 1 no decoder."""
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    search: Search = Search(beam=10)
    """How the model decodes unless it is told otherwise."""

    def build(self, encoder: Encoder, tokenizer: Tokenizer) -> "CtcAttentionModel":
        return CtcAttentionModel(encoder, tokenizer.pieces, self)


class CtcAttentionModel(Model):
    """CTC's blank and the decoder's end are both the last class, so their scores line up."""

    def __init__(self, encoder: Encoder, pieces: Sequence[str], spec: CtcAttentionSpec) -> None:
        super().__init__(encoder)
        self.spec, self._end = spec, len(pieces)
        self.head = CtcHead(encoder.output_dim, pieces) if spec.ctc_weight > 0 else None
        self.decoder = Decoder(spec.decoder, encoder.output_dim, len(pieces)) if spec.ctc_weight < 1 else None
        self.cap = OutputCap()

    def observe(self, facts: SpeechFacts) -> None:
        super().observe(facts)
        self.cap.fit(facts.top_token_rate)

    def forward(self, batch: Batch) -> Loss:
        require_ids_below(self._end, batch.targets, batch.ids)
        frames = self.encode(batch)
        ctc = self.head.loss(self.head.log_probs(frames), batch) if self.head else None
        parts = {"ctc": self.spec.ctc_weight * ctc.sum} if ctc else {}
        if self.decoder:
            parts["attention"] = (1 - self.spec.ctc_weight) * self._decoder_loss(self.decoder, frames, batch)
        count = int(batch.targets.lengths.sum()) + len(frames)
        detached = {name: part.detach() for name, part in parts.items()}
        return Loss(torch.stack(list(parts.values())).sum(), count, detached, ctc.blanks if ctc else None)

    def complete(self, search: Search) -> Search:
        methods: list[Method] = ["joint", "rescore", "attention", "ctc"]
        if not (self.head and self.decoder):
            methods = ["ctc" if self.head else "attention"]
        model, settings = f"a model with ctc_weight={self.spec.ctc_weight:g}", ["ctc_weight"]
        if self.head:
            settings += CTC_SETTINGS
            if search.is_biased:  # The text's scores enter through CTC's own search.
                model, methods = (
                    "decoding with an LM or hot words",
                    [m for m in methods if m in ("rescore", "ctc")],
                )
        if search.method in ("ctc", "attention") and search.ctc_weight is not None:
            raise HarkenError(
                f"The '{search.method}' search has no ctc_weight. Leave it out, or choose 'joint'."
            )
        search = search.over(self.spec.search).over(Search(method=methods[0]))
        search.require_only(model, methods, settings)
        if search.method in ("ctc", "attention"):
            return search.model_copy(update={"ctc_weight": None})
        return search.over(Search(ctc_weight=self.spec.ctc_weight))

    def ctc_log_probs(self, inputs: Padded) -> Padded:
        return self.head.log_probs(self.encoder(inputs)) if self.head else super().ctc_log_probs(inputs)

    def search(self, inputs: Padded, search: Search, languages: Languages) -> list[NBest]:
        frames, beam, weight = self.encoder(inputs), search.beam or 1, search.ctc_weight or 0.0
        caps = (self.cap(inputs.lengths / self.encoder.sample_rate) * (frames.lengths > 0)).tolist()
        if not self.head:
            scorer = AttentionScorer(cast(Decoder, self.decoder), frames)
            return beam_search(scorer, caps, self._end, beam, search.nbest)
        log_probs = self.head.log_probs(frames)
        if not self.decoder or search.method == "ctc":
            lists = ctc_search(log_probs, search, self.head.pieces)
        elif search.method == "rescore":
            lists = ctc_search(log_probs, search.model_copy(update={"nbest": beam}), self.head.pieces)
            lists = [
                hypotheses[: search.nbest] for hypotheses in rescore(self.decoder, frames, lists, weight)
            ]
        else:
            both = Mixture(
                (weight, CtcPrefixScorer(log_probs)), (1 - weight, AttentionScorer(self.decoder, frames))
            )
            lists = beam_search(both, caps, self._end, beam, search.nbest)
        return with_spans(lists, log_probs) if search.timestamps else lists

    def reject_reason(self, num_samples: int, tokens: Sequence[int]) -> Rejection | None:
        num_frames = int(self.encoder.output_lengths(torch.tensor([num_samples])))
        by_text = self.head.reject_text(tokens, num_frames) if self.head else None
        return self.reject_audio(num_samples, num_frames, self.max_samples) or by_text

    def vocabulary_layers(self) -> list[nn.Module]:
        layers = [self.head, *([self.decoder.embedding, self.decoder.output] if self.decoder else [])]
        return [layer for layer in layers if layer]

    def _decoder_loss(self, decoder: Decoder, frames: Padded, batch: Batch) -> Tensor:
        targets = batch.targets
        inputs = Padded(functional.pad(targets.grid(), (1, 0), value=self._end), targets.lengths + 1)
        inputs = inputs.to(frames.data.device)
        states = inputs.with_data(decoder(inputs.data[:, None], decoder.start(frames))[:, 0]).pack().data
        labels = with_end(targets.rows(), self._end)
        return cross_entropy(decoder.output, self._end + 1, states, labels, self.spec.label_smoothing)
