"""Recordings of any length, in memory that does not grow with it."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from harken.audio.pauses import overlapping_windows, split_at_pauses
from harken.decoding.ctc_beam import decode_ctc
from harken.decoding.search import Search
from harken.inference.batching import run_batched, search_batched
from harken.inference.stitching import split_between_words, stitch
from harken.inference.transcription import Piece
from harken.models import Model
from harken.sequences import Padded
from harken.text.tokenizers import Tokenizer

_STRETCH = 1.5  # A clip up to this many windows long is heard whole.
_OVERLAP = 0.2


class LongAudio:
    def __init__(self, model: Model, batch_seconds: float) -> None:
        self._model, self._batch_seconds = model, batch_seconds
        self._rate = model.encoder.sample_rate
        window, limit = round(float(model.window_seconds) * self._rate), model.max_samples
        self.whole_length = min(round(_STRETCH * window), limit or 2 * window)
        """The longest clip that is heard in one piece."""
        self._window = (
            int(self.whole_length / _STRETCH) if model.ctc_alone else min(window, self.whole_length)
        )

    def search(
        self, blocks: Iterable[np.ndarray], search: Search, tokenizer: Tokenizer, language: str | None
    ) -> Iterator[Piece]:
        if self._model.ctc_alone:
            frame_seconds = self._model.encoder.frame_seconds
            length = round(self._window / self._rate / frame_seconds)
            for frames in split_between_words(self.log_probs(blocks), tokenizer.pieces, length):
                (hypotheses,) = decode_ctc(Padded.from_rows([frames]), search, tokenizer.pieces)
                yield Piece(len(frames) * frame_seconds, hypotheses)
            return
        for clips in self._batches(split_at_pauses(blocks, self._rate, self._window)):
            lists = search_batched(self._model, clips, [language] * len(clips), search, self._batch_seconds)
            yield from (
                Piece(len(clip) / self._rate, found) for clip, found in zip(clips, lists, strict=True)
            )

    def log_probs(self, blocks: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """CTC's frames for the whole recording, on the host, a window's worth at a time."""
        frame_length = round(self._model.encoder.frame_seconds * self._rate)
        window = min(self._window, int(self.whole_length / _STRETCH))
        hop = max(1, int((1 - _OVERLAP) * window / frame_length))
        batches = self._batches(overlapping_windows(blocks, window, hop * frame_length))
        return stitch((frames for clips in batches for frames in self._ctc_frames(clips)), hop)

    def _ctc_frames(self, clips: list[np.ndarray]) -> list[Tensor]:
        def run(inputs: Padded, _rows: list[int]) -> list[Tensor]:
            return self._model.ctc_log_probs(inputs).to(torch.device("cpu")).rows()

        return run_batched(self._model, clips, self._batch_seconds, run)

    def _batches(self, clips: Iterator[np.ndarray]) -> Iterator[list[np.ndarray]]:
        while batch := list(islice(clips, max(1, int(self._batch_seconds * self._rate / self._window)))):
            yield batch
