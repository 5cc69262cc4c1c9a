"""Qwen3-ASR. The system turn holds the user's text, and an answer starts by naming its language."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from harken.errors import HarkenError
from harken.pretrained.encoder import FAMILIES, PretrainedEncoderSpec
from harken.pretrained.source import Pretrained
from harken.pretrained.speech_llm import PROMPT, SpeechLlmEncoder
from harken.sequences import Padded

_SUBSAMPLING = 8


class Qwen3Asr(SpeechLlmEncoder):
    """The convolutions take the features in chunks of a second, each of which gives 13 frames."""

    encoder_name, projector_name = "audio_tower", "multi_modal_projector"
    language_header = "language ", "<asr_text>"
    fits_characters = False

    def __init__(self, network: Any, extractor: Any, spec: PretrainedEncoderSpec) -> None:
        super().__init__(network, extractor, spec)
        self.output_dim, self._chunk = network.config.d_model, 2 * network.config.n_window
        self._chunk_frames = -(-self._chunk // _SUBSAMPLING)
        self.frame_seconds = self._chunk * extractor.hop_length / self._chunk_frames / self.sample_rate

    @classmethod
    def read_network(cls, source: Pretrained) -> Any:
        config = source.read("AutoConfig")
        if hasattr(config, "thinker_config"):
            raise HarkenError(
                f"{source.source} is laid out for the qwen-asr package. Name a model in transformers' "
                "format, such as Qwen/Qwen3-ASR-1.7B-hf."
            )
        if any(name.endswith("TokenClassification") for name in config.architectures or ()):
            raise HarkenError(
                f"{source.source} is a forced aligner, which writes no text. Name a recogniser, such as "
                "Qwen/Qwen3-ASR-1.7B-hf."
            )
        return super().read_network(source)

    @classmethod
    def chat(cls, processor: Any) -> str:
        turns = [
            {"role": "system", "content": [{"type": "text", "text": PROMPT}]},
            {"role": "user", "content": [{"type": "audio"}]},
        ]
        return processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    @classmethod
    def with_hotwords(cls, prompt: str, hotwords: Sequence[str]) -> str:
        return f"{prompt}\n{', '.join(hotwords)}".lstrip()

    @classmethod
    def languages(cls) -> dict[str, str]:
        from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

        return dict(LANGUAGE_CODE_TO_NAME)

    def convolutions(self) -> nn.Module:
        return nn.ModuleList([self.network.conv2d1, self.network.conv2d2, self.network.conv2d3])

    def output_lengths(self, num_samples: Tensor) -> Tensor:
        steps = num_samples.clamp(min=self.extractor.min_length) // self.extractor.hop_length
        frames = steps // self._chunk * self._chunk_frames - (-(steps % self._chunk) // _SUBSAMPLING)
        return frames.where(num_samples > 0, 0)

    def extract(self, clip: Tensor) -> Tensor:
        found = self.extractor(clip.numpy(), sampling_rate=self.sample_rate, padding=True, n_window=0)
        return found["input_features"][0].T

    def encode(self, inputs: Padded, seeds: Sequence[int] | None) -> Padded:
        features = self.features(inputs, seeds, self.sample_rate / self.extractor.hop_length)
        to_whole_chunks = 0, -features.width % self._chunk
        spectra = functional.pad(features.grid().mT, to_whole_chunks).contiguous()
        mask = functional.pad(features.mask.to(torch.int64), to_whole_chunks)
        packed = self.network(spectra, mask).last_hidden_state
        return Padded.from_rows(packed.split(self.output_lengths(inputs.lengths).tolist()))


FAMILIES.add("qwen3_asr", Qwen3Asr)
