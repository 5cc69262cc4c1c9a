"""Speech in, text out."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from harken.audio.pauses import split_at_pauses
from harken.audio.reading import read_clip
from harken.data.clips import InputFormat, file_source
from harken.data.plan import device_batches
from harken.decoding.hypothesis import NBest
from harken.decoding.search import Search
from harken.errors import HarkenError
from harken.inference.arrays import clip_from_array
from harken.inference.model_folder import SavedModel
from harken.inference.transcription import Transcription
from harken.models import Model
from harken.nn.weights import decoding_precision, store_frozen_in_bf16
from harken.sequences import Padded
from harken.text.tokenizers import Tokenizer

Audio = str | os.PathLike[str] | np.ndarray | torch.Tensor
_Spoken = tuple[np.ndarray, str | None]
"""A clip and its language."""

BATCH_SECONDS = 120.0
_BATCHES_SORTED_TOGETHER = 8


class Recognizer:
    def __init__(self, model: Model, tokenizer: Tokenizer, search: Search | None = None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.search = model.complete(search or Search())
        self.input_format = InputFormat(model.encoder.sample_rate, model.encoder.feature_dim)

    @classmethod
    def load(cls, name: str | os.PathLike[str], device: str = "auto", **search: Any) -> Self:
        chosen, settings = _choose_device(device), Search.parse(search)
        saved = SavedModel.load(name)
        if chosen.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
            store_frozen_in_bf16(saved.model)
        return cls(saved.model.to(chosen), saved.tokenizer, settings)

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

    def stream(
        self, clips: Iterable[np.ndarray], batch_seconds: float, languages: Iterable[str | None] | None = None
    ) -> Iterator[Transcription]:
        """Transcribe clips that are already in `input_format`, in order, holding a few batches at a time."""
        if not 0 < batch_seconds < math.inf:
            raise HarkenError(f"The batch's seconds must be a positive number, not {batch_seconds}.")
        waiting: list[_Spoken] = []
        seconds = 0.0
        for clip, language in zip(clips, languages or repeat(None), strict=False):
            waiting.append((clip, language))
            seconds += len(clip) / self.input_format.sample_rate
            if seconds >= _BATCHES_SORTED_TOGETHER * batch_seconds:
                yield from self._transcribe(waiting, batch_seconds)
                waiting, seconds = [], 0.0
        yield from self._transcribe(waiting, batch_seconds)

    def _transcribe(self, clips: list[_Spoken], batch_seconds: float) -> list[Transcription]:
        limit, rate = self.model.max_samples, self.input_format.sample_rate
        split = [split_at_pauses(clip, rate, limit) if limit else [clip] for clip, _ in clips]
        pieces = [
            (piece, language) for parts, (_, language) in zip(split, clips, strict=True) for piece in parts
        ]
        found = iter(self._search(pieces, batch_seconds))
        return [
            Transcription.of(list(islice(found, len(parts))), self.tokenizer, self.search.nbest)
            for parts in split
        ]

    @torch.no_grad()
    def _search(self, clips: list[_Spoken], batch_seconds: float) -> list[NBest]:
        device, encoder = next(self.model.parameters()).device, self.model.encoder
        seconds = np.array([len(clip) for clip, _ in clips]) / encoder.sample_rate
        found: dict[int, NBest] = {}
        for indices in device_batches(seconds.clip(min=encoder.min_cost_seconds), batch_seconds):
            inputs = Padded.from_rows([torch.from_numpy(clips[index][0]) for index in indices]).to(device)
            with decoding_precision(self.model):
                lists = self.model.search(inputs, self.search, [clips[index][1] for index in indices])
            found.update(zip(indices, lists, strict=True))
        return [found[index] for index in range(len(clips))]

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
