"""A CTC or Whisper model from transformers, used as it is."""

from harken.encoders.pretrained import PretrainedEncoderSpec
from harken.errors import HarkenError
from harken.models import Architecture
from harken.models.ctc import CtcSpec
from harken.models.whisper import WhisperSpec
from harken.pretrained.tokenizer import own_tokenizer
from harken.text.tokenizers import Tokenizer
from harken.text.tokenizers.character import CharacterTokenizer


def describe_hub_model(source: str) -> tuple[Architecture, Tokenizer]:
    encoder = PretrainedEncoderSpec(source=source, window="full").pinned()
    if encoder.read("AutoConfig").model_type == "whisper":
        return Architecture(encoder=encoder, model=_whisper_as_saved(encoder)), own_tokenizer(encoder, None)
    if pieces := encoder.head_pieces():
        return Architecture(encoder=encoder, model=CtcSpec()), CharacterTokenizer(pieces)
    raise HarkenError(
        f"{source} is neither Whisper nor fine-tuned with CTC, so it cannot write text. If it is a speech "
        f"encoder, train it first: harken train recipe=finetune_ctc encoder={source} data.train=PATH"
    )


def _whisper_as_saved(source: PretrainedEncoderSpec) -> WhisperSpec:
    """A fine-tuned model may have its language and task in its generation config."""
    config = source.read("GenerationConfig")
    language = getattr(config, "language", None)
    return WhisperSpec(
        language=language and language.strip("<|>"), task=getattr(config, "task", None) or "transcribe"
    )
