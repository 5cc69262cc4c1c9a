"""Whisper as the one file that whisper.cpp reads: sizes, mel filters, vocabulary, and then the weights."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harken.errors import HarkenError
from harken.extras import require
from harken.files import naming
from harken.inference.export import whisper
from harken.inference.export.base import EXPORTS, Target
from harken.inference.model_folder import SavedModel
from harken.models.whisper import WhisperModel
from harken.pretrained.lora import merge_adapters
from harken.pretrained.source import quiet_transformers

_RUNTIME, _FILE = "whisper.cpp", "ggml-model.bin"
_MAGIC = int.from_bytes(b"ggml")
_VOCABULARY_SIZES = 51_864, 51_865, 51_866  # From the size it works out where the control tokens are.
_SIZES = [
    "vocab_size",
    *("max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers"),
    "num_mel_bins",
]
_OPENAI_NAMES = {
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "layers": "blocks",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


@torch.no_grad()
@quiet_transformers()
def to_whisper_cpp(saved: SavedModel, folder: Path) -> str:
    model = whisper.require_whisper(saved, _RUNTIME)
    _require_usual_shape(config := model.decoder.config)
    runtime = require("_pywhispercpp", "whisper-cpp")
    merge_adapters(model)
    with naming(path := folder / _FILE), path.open("wb") as file:
        file.write(_integers(_MAGIC, *(getattr(config, name) for name in _SIZES), 1))  # Matrices are fp16.
        filters = model.encoder.filters.T
        file.write(_integers(*filters.shape) + filters.numpy().astype("<f4").tobytes())
        file.writelines(_vocabulary(model))
        for half, module in (("encoder", model.encoder.network), ("decoder", model.decoder)):
            file.writelines(_tensor(f"{half}.{name}", value) for name, value in module.state_dict().items())
    finding = _check(runtime, path, model)
    flags = f"-m {_FILE} -l {whisper.decoding_language(model) or 'auto'}"
    return f"{finding} Run it with {flags}{' --translate' if model.spec.task == 'translate' else ''}."


def _require_usual_shape(config: Any) -> None:
    if config.vocab_size not in _VOCABULARY_SIZES:
        raise HarkenError(
            f"{_RUNTIME} takes only OpenAI's vocabularies, and this one has {config.vocab_size:,} tokens. "
            "Try --to ctranslate2."
        )
    if {config.encoder_ffn_dim, config.decoder_ffn_dim} != {4 * config.d_model}:
        raise HarkenError(
            f"{_RUNTIME} takes only feed-forward layers 4 times as wide as the model. Try --to ctranslate2."
        )


def _integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def _vocabulary(model: WhisperModel) -> Iterator[bytes]:
    """The bytes of each text token."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    yield _integers(model.end)
    for name in model.encoder.spec.read("AutoTokenizer").convert_ids_to_tokens(range(model.end)):
        yield _integers(len(name)) + bytes(byte_of[character] for character in name)


def _tensor(name: str, value: Tensor) -> bytes:
    for pattern, replacement in _OPENAI_NAMES.items():
        name = re.sub(pattern, replacement, name)
    is_half = value.ndim > 1 and "positional" not in name
    if "conv" in name and value.ndim == 1:
        value = value[:, None]
    header = _integers(value.ndim, len(name), is_half, *reversed(value.shape))
    return header + name.encode() + value.numpy().astype("<f2" if is_half else "<f4").tobytes()


def _check(runtime: Any, path: Path, model: WhisperModel) -> str:
    """`runtime` is whisper.cpp's C interface."""
    options = runtime.whisper_full_default_params(runtime.whisper_sampling_strategy.WHISPER_SAMPLING_GREEDY)
    options.no_timestamps, options.max_tokens = True, whisper.TRIAL_TOKENS
    options.translate = model.spec.task == "translate"
    options.temperature_inc, options.no_speech_thold, options.suppress_blank = 0.0, 1.0, False
    options.n_threads, options.print_progress = torch.get_num_threads(), False
    runtime.whisper_log_set(lambda *_: None)
    context = runtime.whisper_init_from_file_with_params(str(path), runtime.whisper_context_default_params())

    def write(clip: np.ndarray, language: str) -> list[int]:
        options.language = language
        runtime.whisper_full(context, options, clip, len(clip))
        return [
            runtime.whisper_full_get_token_id(context, segment, index)
            for segment in range(runtime.whisper_full_n_segments(context))
            for index in range(runtime.whisper_full_n_tokens(context, segment))
        ]

    try:
        return whisper.require_same_choices(model, _RUNTIME, write)
    finally:
        runtime.whisper_free(context)
        runtime.whisper_log_set(None)


EXPORTS.add("whisper.cpp", Target(to_whisper_cpp))
