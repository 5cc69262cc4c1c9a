"""Speech in, text out."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, repeat, tee
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch

from harken.audio.arrays import as_array, as_float, channels_last, mix_down
from harken.data.loading.clips import InputFormat, file_source
from harken.decoding.bias import Bias
from harken.decoding.search import Search
from harken.encoders.acceleration import check_kernels_for_decoding
from harken.errors import HarkenError
from harken.inference.live import CHUNK_MS, PAUSE_SECONDS, Live, live_log_probs, transcribe_live
from harken.inference.long_audio import Hints, LongAudio
from harken.inference.model_folder import SavedModel, model_files
from harken.inference.transcription import Chunk, Transcription, assemble
from harken.models import Model
from harken.nn.weights import store_frozen_in_bf16
from harken.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")
Recording = str | os.PathLike[str] | np.ndarray | torch.Tensor
Audio = Recording | Iterable[Recording]
Samples = np.ndarray | Iterable[np.ndarray]
"""In a recognizer's `input_format`, whole or in blocks."""

BATCH_SECONDS = 120.0
_BATCHES_SORTED_TOGETHER = 8
_LARGE_MODEL = 10**9  # Anything smaller decodes in fp32.


class Recognizer:
    def __init__(
        self, model: Model, tokenizer: Tokenizer, search: Search | None = None, name: str = "model"
    ) -> None:
        self.model, self.tokenizer, self.name = model, tokenizer, name
        self._options = search or Search()
        if self._options.chunk_ms:
            model.encoder.require_streaming()
        self.search = model.complete(self._options)
        if self.search.is_biased and "hotwords" not in model.search_options:
            Bias(self.search, tokenizer.pieces)  # A bad file or hot word shows now, before any audio is read.
        self.input_format = InputFormat(model.encoder.sample_rate, model.encoder.feature_dim)

    @classmethod
    def load(cls, name: str | os.PathLike[str], device: str = "auto", **search: Any) -> Self:
        chosen, settings = _choose_device(device), Search.parse(search)
        with torch.random.fork_rng([]):  # Layers draw initial weights, which must not move the caller's seed.
            saved = SavedModel.load(name)
        if chosen.type == "cpu":
            check_kernels_for_decoding(saved.architecture.encoder)
        elif chosen.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
            store_frozen_in_bf16(saved.model, least=_LARGE_MODEL)
        return cls(saved.model.to(chosen), saved.tokenizer, settings, str(name))

    @property
    def files(self) -> list[Path]:
        """The text files that it was made from, which no output may replace."""
        return [*model_files(self.name), *filter(None, [self.search.lm])]

    def with_options(self, **search: Any) -> Self:
        """The same model, with these decoding options over its own."""
        if not search:
            return self
        return type(self)(self.model, self.tokenizer, self._options.updated(**search), self.name)

    def transcribe(
        self,
        audio: Audio,
        *,
        sample_rate: int | None = None,
        batch_seconds: float = BATCH_SECONDS,
        **search: Any,
    ) -> list[Transcription]:
        """The text of each file or array, in order. Arrays of samples need their `sample_rate`.

        `search` takes decoding options, such as `beam=4`, for this call only.
        """
        return list(self.with_options(**search).stream(self._read(audio, sample_rate), batch_seconds))

    def listen(
        self,
        sample_rate: int = 16000,
        chunk_ms: float | None = None,
        *,
        pause_seconds: float = PAUSE_SECONDS,
        **search: Any,
    ) -> Live:
        """A live stream, to `feed` with samples and then `finish`. `pause_seconds` end an utterance."""
        if search.get("nbest", 1) != 1:
            raise HarkenError("A live stream has one text. For more, call transcribe(chunk_ms=320, nbest=N).")
        chunk_ms = self.search.chunk_ms or CHUNK_MS if chunk_ms is None else chunk_ms
        chosen = self.with_options(chunk_ms=chunk_ms, **search).search
        return Live(self.model, self.tokenizer, chosen, sample_rate, pause_seconds)

    def log_probs(
        self, audio: Audio, *, sample_rate: int | None = None, batch_seconds: float = BATCH_SECONDS
    ) -> list[np.ndarray]:
        """CTC's (frames, classes) for each clip. The classes are `tokenizer.pieces`, then the blank."""
        if chunk_ms := self.search.chunk_ms:
            return [live_log_probs(self.model, chunk_ms, clip) for clip in self._read(audio, sample_rate)]
        long_audio = LongAudio(self.model, self.tokenizer, batch_seconds)
        rows = self._by_length(
            self._read(audio, sample_rate),
            repeat(Hints()),
            long_audio,
            short=lambda clips, _: long_audio.ctc_frames(clips),
            long=lambda blocks, _: torch.cat(list(long_audio.log_probs(blocks))),
        )
        return [row.numpy().copy() for row in rows]

    def stream(
        self,
        clips: Iterable[Samples],
        batch_seconds: float,
        languages: Iterable[str | None] | None = None,
        prompts: Iterable[str | None] | None = None,
    ) -> Iterator[Transcription]:
        """Transcribe clips in order, holding a few batches at a time.

        Any `languages` and `prompts` are the rows' own, and must cover them all. The search's overrule them.
        """
        if self.search.chunk_ms:
            yield from (transcribe_live(self.model, self.tokenizer, self.search, clip) for clip in clips)
            return
        long_audio = LongAudio(self.model, self.tokenizer, batch_seconds)
        # Some hypotheses may spell the same text, so a list is taken from the whole beam.
        wide = self.search.model_copy(update={"nbest": self.search.beam if self.search.nbest > 1 else 1})
        ahead, of_rows = tee(map(Hints, _for_each(languages, "languages"), _for_each(prompts, "prompts")))
        found: Iterator[Iterable[Chunk]] = self._by_length(
            clips,
            ahead,
            long_audio,
            short=lambda clips, hints: [[chunk] for chunk in long_audio.search_clips(clips, wide, hints)],
            long=lambda blocks, hints: long_audio.search(blocks, self.search, hints),
        )
        detected = Counter[str]()
        for chunks, hints in zip(found, of_rows, strict=False):
            result = assemble(chunks, self.tokenizer, self.model.encoder.frame_seconds, self.search.nbest)
            if result.language and not (hints.language or self.search.language):
                detected[result.language] += 1
            yield result
        if len(detected) > 1:
            counts = ", ".join(f"{name} ({count:,})" for name, count in detected.most_common())
            log.warning(
                f"Clips that name no language were decoded in several: {counts}. If they share one, give "
                f"it, as in --language {detected.most_common(1)[0][0]}. Otherwise use --language auto."
            )

    def _by_length(
        self,
        clips: Iterable[Samples],
        hints: Iterable[Hints],
        long_audio: LongAudio,
        short: Callable[[list[np.ndarray], list[Hints]], Iterable[T]],
        long: Callable[[Iterable[np.ndarray], Hints], T],
    ) -> Iterator[T]:
        """A result for each clip, in order. Short clips wait to be batched, and a long one is streamed."""
        waiting, named, seconds = list[np.ndarray](), list[Hints](), 0.0
        for clip, own in zip(clips, hints, strict=False):
            blocks = iter([clip] if isinstance(clip, np.ndarray) else clip)
            start = long_audio.read_start(blocks)
            if is_short := len(start) <= long_audio.whole_length:
                waiting.append(start)
                named.append(own)
            seconds += len(start) / self.input_format.sample_rate
            if not is_short or seconds >= _BATCHES_SORTED_TOGETHER * long_audio.batch_seconds:
                yield from short(waiting, named)
                waiting, named, seconds = [], [], 0.0
            if not is_short:
                yield long(chain([start], blocks), own)
        yield from short(waiting, named)

    def _read(self, audio: Audio, sample_rate: int | None) -> Iterator[Samples]:
        items = [audio] if isinstance(audio, str | os.PathLike | np.ndarray | torch.Tensor) else audio
        for index, item in enumerate(items):
            if isinstance(item, str | os.PathLike):
                yield self.input_format.blocks(file_source(Path(item)))
            else:
                yield self._convert(item, sample_rate, f"audio[{index}]")

    def _convert(self, item: Any, sample_rate: int | None, name: str) -> np.ndarray:
        if not np.isfinite(clip := as_float(as_array(item, name))).all():
            raise HarkenError(f"{name} holds NaN or infinity. Mend the step that made it.")
        if self.input_format.feature_dim:
            return self.input_format.convert(clip, 0, name=name)
        if sample_rate is None or sample_rate < 1:
            raise HarkenError(f"{name} is an array, so give its rate: transcribe(audio, sample_rate=16000).")
        return self.input_format.convert(
            mix_down(channels_last(clip, name))[0], round(sample_rate), name=name
        )


def _for_each(values: Iterable[str | None] | None, name: str) -> Iterator[str | None]:
    remaining = iter(values or repeat(None))
    for index in count():
        if (value := next(remaining, ...)) is ...:
            raise HarkenError(f"{name} ends before clips[{index}]. Give one for each clip, or None.")
        yield value


def _choose_device(name: str) -> torch.device:
    num_gpus = torch.cuda.device_count()
    choices = ["cpu", *(["cuda"] if num_gpus else []), *(f"cuda:{index}" for index in range(num_gpus))]
    if name == "auto":
        return torch.device("cuda" if num_gpus else "cpu")
    if str(name) not in choices:
        raise HarkenError(f"This machine has no device '{name}'. Choose from: auto, {', '.join(choices)}.")
    return torch.device(name)
