"""Pretrained families at full size, with random weights, so that no download is needed."""

import json
from pathlib import Path
from typing import Any

import tiny_hub
import torch
import transformers
from gpu.work import Work

_DEEP = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
_PARAKEET = _DEEP | {"num_attention_heads": 8, "num_key_value_heads": 8, "subsampling_conv_channels": 256}
# Those of wav2vec2-large, w2v-BERT 2.0, whisper-medium, TinyLlama, and the 0.6B Parakeets and Qwen3-ASR.
_FULL_SIZES: dict[str, dict[str, Any]] = {
    "wav2vec2": _DEEP
    | {"conv_dim": (512,) * 7, "num_conv_pos_embeddings": 128, "num_conv_pos_embedding_groups": 16},
    "w2v-bert": _DEEP | {"conv_depthwise_kernel_size": 31, "add_adapter": False, "output_hidden_size": 1024},
    "whisper": {"d_model": 1024, "init_std": 0.02}
    | {
        f"{half}_{key}": value
        for half in ("encoder", "decoder")
        for key, value in (("layers", 24), ("attention_heads", 16), ("ffn_dim", 4096))
    },
    "llama": {"hidden_size": 2048, "num_hidden_layers": 22, "intermediate_size": 5632, "head_dim": 64}
    | {"num_attention_heads": 32, "num_key_value_heads": 4},
    "parakeet": {"encoder_config": _PARAKEET | {"num_mel_bins": 80}},
    "parakeet-tdt": {
        "encoder_config": _PARAKEET | {"num_mel_bins": 128, "dropout": 0.1, "attention_dropout": 0.1},
        "decoder_hidden_size": 640,
    },
    "qwen3-asr": {
        "audio_config": {"d_model": 896, "encoder_layers": 18, "encoder_attention_heads": 14}
        | {"encoder_ffn_dim": 3584, "output_dim": 1024, "downsample_hidden_size": 480}
        | {"num_mel_bins": 128, "n_window_infer": 800},
        "text_config": _DEEP
        | {"num_hidden_layers": 28, "layer_types": ["full_attention"] * 28, "intermediate_size": 3072}
        | {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 65536},
    },
}
_VOCABULARIES = {"whisper": 51865, "llama": 32000, "qwen3-asr": 151936}
_OPTIONS = {"parakeet-tdt": {"num_spare": 8128}}


def random_model(work: Work, name: str) -> Path:
    folder = work.scratch / name
    if not (folder / "whole").exists():
        config = transformers.AutoConfig.from_pretrained(
            tiny_hub.save(name, folder, **_OPTIONS.get(name, {}))
        )
        if size := _VOCABULARIES.get(name):
            config.get_text_config().vocab_size = size
            _fill_vocabulary(folder / "tokenizer.json", size)
        if not work.small:
            _resize(config, _FULL_SIZES[name], folder)
        with torch.device(work.device):
            model = getattr(transformers, config.architectures[0])(config)
        if (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        model.save_pretrained(folder)
        (folder / "whole").touch()
    return folder


def _fill_vocabulary(file: Path, size: int) -> None:
    """Harken refuses a tokenizer that is much smaller than its weights."""
    tokenizer = json.loads(file.read_text())
    pieces = tokenizer["model"]["vocab"]
    pieces |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    pieces |= {f"spare{index}": index for index in range(len(pieces), size)}
    file.write_text(json.dumps(tokenizer))


def _resize(config: Any, sizes: dict[str, Any], folder: Path) -> None:
    for key, value in (sizes | {"initializer_range": 0.02}).items():
        if isinstance(value, dict):
            _resize(getattr(config, key), value, folder)
        else:
            setattr(config, key, value)
    if "num_mel_bins" in sizes:
        processor = transformers.AutoProcessor.from_pretrained(folder)
        processor.feature_extractor = type(processor.feature_extractor)(feature_size=sizes["num_mel_bins"])
        processor.save_pretrained(folder)
