"""Everything needed to build a model, but for its tokenizer and weights."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from harken.encoders import ENCODERS, EncoderSpec
from harken.models.base import MODELS, Model, ModelSpec
from harken.spec import Spec
from harken.text.tokenizers import Tokenizer

AnyEncoder = Annotated[SerializeAsAny[EncoderSpec], BeforeValidator(ENCODERS.validate)]
AnyModel = Annotated[SerializeAsAny[ModelSpec], BeforeValidator(MODELS.validate)]


class Architecture(Spec):
    encoder: AnyEncoder
    model: AnyModel

    def build(self, tokenizer: Tokenizer) -> Model:
        encoder = self.encoder.build()
        if self.encoder.frozen:
            encoder.requires_grad_(False)
        return self.model.build(encoder, tokenizer)
