"""A transducer that starts from the predictor and the joiner that its encoder came with."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, field_validator

from harken.decoding.search import Search
from harken.encoders import Encoder, EncoderSpec
from harken.models.base import MODELS, ModelSpec
from harken.models.transducer import TransducerModel, TransducerSpec
from harken.models.vocabulary import HeadChoice, choose_vocabulary
from harken.nn.weights import copy_rows, overwrite
from harken.pretrained import PretrainedEncoderSpec
from harken.pretrained.parakeet import Parakeet
from harken.pretrained.parakeet.transducer import BY_TOKEN
from harken.text.tokenizers import Tokenizer, TokenizerSpec

_LM_WEIGHT = 0.2  # Its predictor is a good language model already. At the usual weight, rare words are lost.


@MODELS.register
class PretrainedTransducerSpec(ModelSpec):
    """Its shape is the source's. An encoder that came with no transducer gets a new, default one."""

    kind: str = "pretrained_transducer"
    head: HeadChoice = "auto"
    """What becomes of the source's vocabulary."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """In the predictor."""
    # The rest are those of any transducer.
    sigma: NonNegativeFloat = 0.0
    loss: Literal["exact", "pruned"] = "exact"
    ctc_weight: float = Field(0.0, ge=0, lt=1)
    search: Search = Search(lm_weight=_LM_WEIGHT)
    has_first_stage: ClassVar[bool] = True

    @field_validator("search", mode="before")
    @classmethod
    def _keep_lm_weight(cls, given: Any) -> Any:
        return {"lm_weight": _LM_WEIGHT} | given if isinstance(given, dict) else given

    def make_tokenizer(
        self, spec: TokenizerSpec | None, encoder: EncoderSpec, texts: Iterable[str]
    ) -> Tokenizer:
        pieces = Parakeet.transducer_pieces(encoder) if isinstance(encoder, PretrainedEncoderSpec) else None
        return choose_vocabulary(self.require_tokenizer(spec), texts, encoder, pieces, self.head)

    def build(self, encoder: Encoder, tokenizer: Tokenizer) -> TransducerModel:
        released = encoder.transducer if isinstance(encoder, Parakeet) else None
        settings = self.model_dump(exclude={"kind", "head", "dropout"}) | (
            released.settings if released else {}
        )
        settings["predictor"] = settings.get("predictor", {}) | {"dropout": self.dropout}
        model = TransducerSpec.parse(settings, "model").build(encoder, tokenizer)
        if released:
            model.known_token_rate = 1 / encoder.frame_seconds
            for name, weight in released.weights.items():
                if name.startswith(BY_TOKEN):
                    copy_rows(model.get_parameter(name), tokenizer.pieces, weight, released.pieces, fill=True)
                else:
                    overwrite(model.get_parameter(name), weight)
        return model
