"""What the adapter of a released speech LLM supplies: its encoder, its projector and its prompt format."""

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from harken.errors import HarkenError
from harken.pretrained.encoder import PretrainedEncoder, PretrainedEncoderSpec
from harken.pretrained.lora import merge_adapters
from harken.pretrained.source import Pretrained
from harken.sequences import Padded
from harken.text.tokenizers import PretrainedTokenizer, Tokenizer, TokenizerSpec

AUDIO, PROMPT = "{audio}", "{prompt}"
SETTINGS_KEY = "harken"
"""Under it, an export's config.json keeps the language and the prompt that it was trained with."""


class SpeechLlmEncoder(PretrainedEncoder):
    """Features come from the family's own extractor, a clip at a time, since it would hear the padding."""

    encoder_name: ClassVar[str]
    projector_name: ClassVar[str]
    """What transformers' base model calls the two parts."""
    default_prompt: ClassVar[str] = ""
    language_header: ClassVar[tuple[str, str] | None] = None
    """What stands before and after the language's name, if an answer starts by naming it."""

    @classmethod
    def load(cls, spec: PretrainedEncoderSpec) -> Self:
        network = getattr(cls.read_network(spec).model, cls.encoder_name)
        return cls(network, spec.read("AutoFeatureExtractor"), spec)

    @classmethod
    def read_network(cls, source: Pretrained) -> Any:
        """The whole model. An adapter that it came with is merged in: all that Harken gives it is speech."""
        network = source.read_model("AutoModelForMultimodalLM")
        merge_adapters(network)
        network._hf_peft_config_loaded = False  # Or it would look for the adapter when it is saved.
        return network.requires_grad_()

    @classmethod
    def released_model(cls, spec: PretrainedEncoderSpec) -> tuple[dict[str, Any], Tokenizer]:
        settings = getattr(spec.read("AutoConfig"), SETTINGS_KEY, {})
        model = {"kind": "speech_llm", "source": spec.source, "revision": spec.revision}
        return settings | model, transcript_tokenizer(spec)

    @classmethod
    def template(cls, source: Pretrained) -> str:
        """The chat up to the answer, with `AUDIO` and `PROMPT` where the speech and the user's text go."""
        processor = source.read("AutoProcessor")
        if not (processor.chat_template or processor.tokenizer.chat_template):
            raise HarkenError(
                f"{source.source} has no chat template. Copy chat_template.jinja into it from the model "
                "that it was made from."
            )
        audio_token = source.read("AutoConfig").audio_token_id
        if processor.tokenizer.convert_tokens_to_ids(processor.audio_token) != audio_token:
            raise source.wrong_tokenizer(f"Its token {audio_token} is not {processor.audio_token}.")
        return cls.chat(processor).replace(processor.audio_token, AUDIO)

    @classmethod
    @abstractmethod
    def chat(cls, processor: Any) -> str:
        """The family's request for a transcript through its chat template, with `PROMPT` in it."""

    @classmethod
    @abstractmethod
    def with_hotwords(cls, prompt: str, hotwords: Sequence[str]) -> str: ...

    @classmethod
    def languages(cls) -> dict[str, str]:
        """The names that may stand in `language_header`, by code."""
        return {}

    @abstractmethod
    def extract(self, clip: Tensor) -> Tensor:
        """(frames, bands) of a clip on the host."""

    def features(self, inputs: Padded, seeds: Sequence[int] | None, frames_per_second: float) -> Padded:
        with torch.autocast("cpu", enabled=False):
            features = Padded.from_rows([self.extract(clip) for clip in inputs.to("cpu").rows()])
        return self.augment(features.to(inputs.data.device), seeds, frames_per_second)

    def projected_lengths(self, num_frames: Tensor) -> Tensor:
        """The positions that the LLM reads."""
        return num_frames

    def project(self, projector: nn.Module, frames: Padded) -> Padded:
        if not frames.width:
            return frames
        return Padded(projector(frames.grid()).float(), self.projected_lengths(frames.lengths))

    def layers(self) -> nn.ModuleList:
        return self.network.layers


def transcript_tokenizer(source: Pretrained, asked: TokenizerSpec | None = None) -> PretrainedTokenizer:
    """An answer starts with no space. Tags such as `<asr_text>` count as special, and so stay text in it."""
    source.own_tokenizer(asked)
    description = json.loads(source.read("AutoTokenizer").backend_tokenizer.to_str())
    for token in description["added_tokens"]:
        token["special"] |= bool(re.fullmatch(r"<.+>", token["content"]))
    strip = {"type": "Strip", "strip_left": True, "strip_right": False}
    steps = [strip, *filter(None, [description["normalizer"]])]
    description["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return PretrainedTokenizer(json.dumps(description))
