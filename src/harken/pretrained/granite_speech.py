"""IBM's Granite Speech. The user's turn holds the speech, then an instruction and any keywords."""

import logging
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from harken.pretrained.encoder import FAMILIES, PretrainedEncoderSpec
from harken.pretrained.source import Pretrained
from harken.pretrained.speech_llm import PROMPT, SpeechLlmEncoder
from harken.sequences import Padded

log = logging.getLogger(__name__)

_SYSTEM = (
    "Knowledge Cutoff Date: April 2024.\nToday's Date: December 19, 2024.\n"
    "You are Granite, developed by IBM. You are a helpful AI assistant"
)


class GraniteSpeech(SpeechLlmEncoder):
    """Its Conformer has no mask, so each clip runs alone. BatchNorm keeps its released statistics."""

    encoder_name, projector_name = "encoder", "projector"
    default_prompt = "can you transcribe the speech into a written format?"
    after_audio = ""

    def __init__(self, network: Any, extractor: Any, spec: PretrainedEncoderSpec) -> None:
        super().__init__(network, extractor, spec)
        config = spec.read("AutoConfig")
        self.output_dim = config.projector_config.encoder_hidden_size
        self._hop, self._fft_size = (extractor.melspec_kwargs[key] for key in ("hop_length", "n_fft"))
        self.frame_seconds = 2 * self._hop / self.sample_rate
        self._window, self._queries = config.window_size, config.window_size // config.downsample_rate
        if config.has_lora_adapter and not (spec.folder / "adapter_config.json").is_file():
            log.warning(
                f"The config of {spec.source} says that it has a LoRA adapter, and there is none. Unless "
                "that was merged in, copy adapter_config.json and adapter_model.safetensors into its folder."
            )

    @classmethod
    def read_network(cls, source: Pretrained) -> Any:
        network = super().read_network(source)
        network.config.has_lora_adapter = False
        return network

    @classmethod
    def chat(cls, processor: Any) -> str:
        """Where the template would make up a system turn, with today's date, it gets IBM's usual one."""

        def render(*turns: dict[str, str]) -> str:
            return processor.tokenizer.apply_chat_template(
                list(turns),
                chat_template=processor.tokenizer.chat_template or processor.chat_template,
                tokenize=False,
                add_generation_prompt=True,
            )

        user = {"role": "user", "content": processor.audio_token + cls.after_audio + PROMPT}
        alone = render(user)
        return render({"role": "system", "content": _SYSTEM}, user) if "system" in alone else alone

    @classmethod
    def with_hotwords(cls, prompt: str, hotwords: Sequence[str]) -> str:
        return f"{prompt} Keywords: {', '.join(hotwords)}"

    def convolutions(self) -> nn.Module:
        return self.network.input_linear

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm1d):
                layer.eval()
        return self

    def output_lengths(self, num_samples: Tensor) -> Tensor:
        """The transform mirrors half a window at each end, which a shorter clip cannot fill."""
        return ((num_samples // self._hop + 1) // 2).where(num_samples > self._fft_size // 2, 0)

    def projected_lengths(self, num_frames: Tensor) -> Tensor:
        return -(-num_frames // self._window) * self._queries

    def extract(self, clip: Tensor) -> Tensor:
        return self.extractor(clip)["input_features"][0]

    def encode(self, inputs: Padded, seeds: Sequence[int] | None) -> Padded:
        rows = self.features(inputs, seeds, 1 / self.frame_seconds).rows()
        if self.spec.checkpointing and torch.is_grad_enabled():
            return Padded.from_rows([checkpoint(self._alone, row, use_reentrant=False) for row in rows])
        return Padded.from_rows([self._alone(row) for row in rows])

    def _alone(self, features: Tensor) -> Tensor:
        return self.network(features[None]).last_hidden_state[0]


class GraniteSpeechPlus(GraniteSpeech):
    after_audio = " "


FAMILIES.add("granite_speech", GraniteSpeech)
FAMILIES.add("granite_speech_plus", GraniteSpeechPlus)
