"""Models from transformers, with an adapter for each family. The library is imported only on use."""

from harken.pretrained import granite_speech, parakeet, qwen3_asr, wav2vec2, whisper  # noqa: F401  They register their families.
from harken.pretrained.encoder import FAMILIES, PretrainedEncoder, PretrainedEncoderSpec

__all__ = ["FAMILIES", "PretrainedEncoder", "PretrainedEncoderSpec"]
