"""Whisper as a folder that faster-whisper opens."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from harken.extras import require
from harken.inference.export import whisper
from harken.inference.export.base import EXPORTS, Target
from harken.inference.model_folder import SavedModel
from harken.pretrained.source import quiet_transformers

_RUNTIME = "faster-whisper"


@torch.no_grad()
@quiet_transformers()
def to_ctranslate2(saved: SavedModel, folder: Path, int8: bool = False) -> str:
    model = whisper.require_whisper(saved, _RUNTIME)
    runtime = require("faster_whisper", "ctranslate2")
    converters = require("ctranslate2.converters", "ctranslate2")
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".transformers-") as scratch:
        whisper.save_for_transformers(model, Path(scratch))
        # Without these two, faster-whisper takes whisper-tiny's tokenizer and 80 bands.
        files = ["tokenizer.json", "preprocessor_config.json"]
        converter = converters.TransformersConverter(scratch, copy_files=files)
        converter.convert(str(folder), quantization="int8" if int8 else None, force=True)
    exported = runtime.WhisperModel(str(folder), device="cpu", cpu_threads=torch.get_num_threads())
    greedy = {
        "beam_size": 1,
        "temperature": 0,
        "no_speech_threshold": None,
        "without_timestamps": True,
        "task": model.spec.task,
        "max_new_tokens": 2 * whisper.TRIAL_TOKENS,  # It writes half of that.
    }
    banned = model.banned.nonzero()[:, 0].tolist()

    def write(clip: np.ndarray, language: str) -> list[int]:
        # It would fill the rest of the window with zeros for features, where Harken has silence.
        window = np.pad(clip, (0, model.max_samples - len(clip)))
        segments, _ = exported.transcribe(
            window, language, suppress_blank=False, suppress_tokens=banned, **greedy
        )
        return [token for segment in segments for token in segment.tokens]

    finding = whisper.require_same_choices(model, _RUNTIME, write)
    options = [f'language="{code}"'] if (code := whisper.decoding_language(model)) else []
    options += ['task="translate"'] if model.spec.task == "translate" else []
    return f"{finding} Give its transcribe {', '.join(options)}." if options else finding


EXPORTS.add("ctranslate2", Target(to_ctranslate2, ("int8",)))
