"""Builds the right wrapper for a pretrained encoder, and decides which of its weights train."""

from typing import Any, Literal

from pydantic import Field

from harken.encoders.base import ENCODERS, Encoder, EncoderSpec
from harken.encoders.pretrained.base import PretrainedEncoder
from harken.encoders.pretrained.heads import read_head, read_pieces
from harken.encoders.pretrained.wav2vec2 import Wav2Vec2, Wav2Vec2Bert
from harken.encoders.pretrained.whisper import Whisper
from harken.errors import HarkenError
from harken.nn.augmentation import SpecAugment
from harken.pretrained.source import Pretrained
from harken.pretrained.tuning import Lora, recompute_activations

_FAMILIES: dict[str, type[PretrainedEncoder]] = {
    "wav2vec2": Wav2Vec2,  # MMS and XLS-R too.
    "hubert": Wav2Vec2,
    "wavlm": Wav2Vec2,
    "wav2vec2-bert": Wav2Vec2Bert,
    "whisper": Whisper,
}


@ENCODERS.register
class PretrainedEncoderSpec(Pretrained, EncoderSpec):
    kind: str = "pretrained"
    freeze_convolutions: bool = True
    lora: Lora = None
    """Trains adapters alone."""
    checkpointing: bool = False
    layerdrop: float = Field(0.0, ge=0, lt=1)
    spec_augment: SpecAugment | None = SpecAugment(
        frequency_share=0.1, time_masks_per_second=1, time_mask_seconds=0.15
    )
    window: Literal["true_length", "full"] = "true_length"
    """Whether Whisper reads a clip at its own length, or padded to the 30 s that it was trained on."""

    @property
    def skips_weights(self) -> bool:
        return self.layerdrop > 0

    def head_pieces(self) -> list[str] | None:
        return list(read_pieces(self).values()) if self._has_head(self.read("AutoConfig")) else None

    def build(self) -> Encoder:
        config = self.read("AutoConfig")
        if config.model_type not in _FAMILIES:
            raise HarkenError(
                f"{self.source} is a {config.model_type} model, which Harken cannot use as a speech encoder. "
                f"Name one of these sorts: {', '.join(_FAMILIES)}."
            )
        # Harken masks by each utterance's seed, so the library's own masking and its embedding stay out.
        config.mask_time_prob = config.mask_feature_prob = 0.0
        config.layerdrop = config.encoder_layerdrop = self.layerdrop
        model = self.read_model("AutoModelForCTC" if self._has_head(config) else "AutoModel", config=config)
        encoder = _FAMILIES[config.model_type](model.base_model, self.read("AutoFeatureExtractor"), self)
        if self._has_head(config):
            encoder.head = read_head(self, model)
        if self.lora:
            encoder.requires_grad_(False)
        elif self.freeze_convolutions:
            encoder.convolutions().requires_grad_(False)
        if self.lora:
            self.lora.apply(encoder.layers())
        if self.checkpointing:
            recompute_activations(encoder.layers())
        return encoder

    def _has_head(self, config: Any) -> bool:
        """A trainer's checkpoint may lack the vocabulary, without which its head means nothing."""
        by_ctc = any(name.endswith("ForCTC") for name in config.architectures or ())
        return by_ctc and (self.folder / "vocab.json").is_file()
