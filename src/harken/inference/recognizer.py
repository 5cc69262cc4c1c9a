"""Speech in, text out."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from harken.audio.reading import read_clip
from harken.data.clips import InputFormat, file_source
from harken.data.plan import device_batches
from harken.errors import HarkenError
from harken.inference.arrays import clip_from_array
from harken.inference.model_folder import SavedModel
from harken.models import Model
from harken.sequences import Padded
from harken.text.tokenizers import Tokenizer

Audio = str | os.PathLike[str] | np.ndarray | torch.Tensor

BATCH_SECONDS = 120.0
_BATCHES_SORTED_TOGETHER = 8


@dataclass(frozen=True)
class Transcription:
    text: str


class Recognizer:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.input_format = InputFormat(model.encoder.sample_rate, model.encoder.feature_dim)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "auto") -> Self:
        chosen = _choose_device(device)
        saved = SavedModel.load(Path(path).expanduser())
        return cls(saved.model.to(chosen), saved.tokenizer)

    def transcribe(
        self,
        audio: Iterable[Audio] | Audio,
        *,
        sample_rate: int | None = None,
        batch_seconds: float = BATCH_SECONDS,
    ) -> list[Transcription]:
        """The text of each file or array, in order. Arrays of samples need their `sample_rate`."""
        items = [audio] if isinstance(audio, str | os.PathLike | np.ndarray | torch.Tensor) else audio
        clips = (self._read(item, index, sample_rate) for index, item in enumerate(items))
        return list(self.stream(clips, batch_seconds))

    def stream(self, clips: Iterable[np.ndarray], batch_seconds: float) -> Iterator[Transcription]:
        """Transcribe clips that are already in `input_format`, in order, holding a few batches at a time."""
        if not 0 < batch_seconds < math.inf:
            raise HarkenError(f"The batch's seconds must be a positive number, not {batch_seconds}.")
        waiting: list[np.ndarray] = []
        seconds = 0.0
        for clip in clips:
            waiting.append(clip)
            seconds += len(clip) / self.input_format.sample_rate
            if seconds >= _BATCHES_SORTED_TOGETHER * batch_seconds:
                yield from self._decode(waiting, batch_seconds)
                waiting, seconds = [], 0.0
        yield from self._decode(waiting, batch_seconds)

    @torch.no_grad()
    def _decode(self, clips: list[np.ndarray], batch_seconds: float) -> list[Transcription]:
        device = next(self.model.parameters()).device
        seconds = np.array([len(clip) for clip in clips]) / self.input_format.sample_rate
        texts = {}
        for indices in device_batches(seconds, batch_seconds):
            inputs = Padded.from_rows([torch.from_numpy(clips[index]) for index in indices])
            for index, hypothesis in zip(indices, self.model.decode(inputs.to(device)), strict=True):
                texts[index] = self.tokenizer.decode(hypothesis.tokens)
        return [Transcription(texts[index]) for index in range(len(clips))]

    def _read(self, item: Audio, index: int, sample_rate: int | None) -> np.ndarray:
        if isinstance(item, str | os.PathLike):
            return self.input_format.convert(*read_clip(file_source(Path(item))), name=str(item))
        name = f"audio[{index}]"
        clip, rate = clip_from_array(item, sample_rate, self.input_format, name)
        return self.input_format.convert(clip, rate, name=name)


def _choose_device(name: str) -> torch.device:
    num_gpus = torch.cuda.device_count()
    choices = ["cpu", *(["cuda"] if num_gpus else []), *(f"cuda:{index}" for index in range(num_gpus))]
    if name == "auto":
        return torch.device("cuda" if num_gpus else "cpu")
    if str(name) not in choices:
        raise HarkenError(f"This machine has no device '{name}'. Choose from: auto, {', '.join(choices)}.")
    return torch.device(name)
