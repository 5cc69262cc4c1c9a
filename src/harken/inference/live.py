"""Recognition of audio that is still arriving, in memory and time for each chunk that do not grow."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor

from harken.audio.arrays import as_array, as_float, channels_last
from harken.data.loading.clips import InputFormat
from harken.decoding.ctc import LiveCtcSearch
from harken.decoding.search import Hypothesis, NBest, Search
from harken.decoding.transducer import LiveTransducerSearch
from harken.encoders import Encoder
from harken.errors import HarkenError
from harken.inference.transcription import Chunk, Segment, Transcription, Word, assemble
from harken.models import Model
from harken.models.ctc import CtcHead
from harken.models.transducer import TransducerModel
from harken.nn.weights import decoding_precision
from harken.text.tokenizers import Tokenizer
from harken.text.writing import is_unspaced, join_texts

log = logging.getLogger(__name__)

CHUNK_MS = 320
PAUSE_SECONDS = 1.2
_LONGEST_UTTERANCE_SECONDS = 20.0
_MOST_CHANNELS = 16
_MOST_FILL_SECONDS = 2.0


@dataclass(frozen=True)
class Heard:
    """A stream so far. Times are in seconds from its start."""

    text: str = ""
    """`final`, and then `partial`."""
    final: str = ""
    """The text of the utterances that have ended. It only ever grows."""
    partial: str = ""
    """That of the utterance in progress, which may still change."""
    words: tuple[Word, ...] = ()
    """Those of `text`."""
    segments: tuple[Segment, ...] = ()
    """The utterances that have ended."""


class Live:
    """One stream. `Recognizer.listen` makes it, and any number of them can share a model."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, search: Search, sample_rate: int, pause_seconds: float
    ) -> None:
        for name, value, least in (("sample_rate", sample_rate, 1), ("pause_seconds", pause_seconds, 0.1)):
            if not (isinstance(value, Real) and least <= value < math.inf):
                raise HarkenError(f"{name} is {value!r}. Give a number of at least {least}.")
        encoder, self._tokenizer = model.encoder, tokenizer
        self._format, self._frame_seconds = (
            InputFormat(encoder.sample_rate, encoder.feature_dim),
            encoder.frame_seconds,
        )
        self._utterances = Utterances(model, tokenizer, search, pause_seconds)
        self._resampler = None
        if not encoder.feature_dim and sample_rate != encoder.sample_rate:
            self._resampler = soxr.ResampleStream(float(sample_rate), encoder.sample_rate, 1, quality="HQ")
        self._ended = self._heard = Heard()
        self._shown: Hypothesis | None = None
        self._seconds, self._is_finished = 0.0, False  # Where the utterance in progress starts.
        self._mixed_energy, self._channel_energy = 0.0, 0.0

    def feed(self, samples: Any) -> Heard:
        """Take the next samples, however many: (samples,) or (samples, channels), as floats or int16."""
        if self._is_finished:
            raise HarkenError("This stream has finished. Start another with recognizer.listen().")
        block = self._convert(samples)
        return self._report(
            self._utterances.feed(self._resampler.resample_chunk(block) if self._resampler else block)
        )

    def finish(self) -> Heard:
        """Hear out what has been fed, and end the last utterance."""
        if self._is_finished:
            return self._heard
        self._is_finished, rest = True, self._format.silence(0)
        if self._resampler:
            rest = self._resampler.resample_chunk(rest, last=True)
        return self._report([*self._utterances.feed(rest), self._utterances.finish()])

    def _convert(self, samples: Any) -> np.ndarray:
        if isinstance(samples, bytes | bytearray):
            raise HarkenError("feed was given bytes. For 16-bit PCM, give numpy.frombuffer(data, 'int16').")
        if isinstance(samples, str | PathLike):
            raise HarkenError("feed takes samples. For a file, call transcribe(path, chunk_ms=320).")
        if not np.isfinite(block := as_float(as_array(samples, "samples"))).all():
            raise HarkenError("samples holds NaN or infinity, and was not fed. Mend the step that made it.")
        if not block.size:
            return self._format.silence(0)
        if self._format.feature_dim:
            return self._format.convert(block, 0, name="samples")
        if block.ndim == 1:
            return block
        # A short piece may have fewer samples than channels.
        is_plain = block.ndim == 2 and block.shape[1] <= _MOST_CHANNELS
        return self._mix_down(block if is_plain else channels_last(block, "samples"))

    def _mix_down(self, block: np.ndarray) -> np.ndarray:
        """Always the mean, since a choice for each piece would depend on how the stream was cut."""
        mixed = block.mean(1)
        self._mixed_energy += float(np.square(mixed).sum())
        self._channel_energy += float(np.square(block).sum()) / block.shape[1]
        if self._channel_energy > 1 and self._mixed_energy < self._channel_energy / (10 * block.shape[1]):
            log.warning(
                "The channels of this stream cancel each other, so little is heard. Feed one of them."
            )
            self._mixed_energy = math.inf  # Once is enough.
        return mixed

    def _report(self, ended: list[Chunk]) -> Heard:
        for chunk in ended:
            text, words = self._read(chunk)
            self._seconds += chunk.seconds
            if text:
                before, final = self._ended, join_texts([self._ended.final, text])
                segment = Segment(text, words[0].start, words[-1].end)
                self._ended = Heard(final, final, "", before.words + words, (*before.segments, segment))
        best = self._utterances.best
        if ended or best is not self._shown:
            text, words = self._read(Chunk(self._utterances.seconds, [best]))
            whole = join_texts([self._ended.final, text])
            self._heard = replace(self._ended, text=whole, partial=text, words=self._ended.words + words)
            self._shown = best
        return self._heard

    def _read(self, chunk: Chunk) -> tuple[str, tuple[Word, ...]]:
        before = Chunk(self._seconds, [Hypothesis((), 0.0)])
        found = assemble([before, chunk], self._tokenizer, self._frame_seconds, 1)
        return found.text, found.words


class FrameStream:
    """An encoder's chunks, from its input in blocks of any length."""

    def __init__(self, model: Model, chunk_ms: float) -> None:
        self._model, self._precision = model, decoding_precision(model)
        self.chunk_frames = chunk_frames(model.encoder, chunk_ms)
        self._state = model.encoder.start(self.chunk_frames)
        self._chunk_length = round(
            self.chunk_frames * model.encoder.frame_seconds * model.encoder.sample_rate
        )
        self.length = 0

    @contextmanager
    def decoding(self) -> Iterator[None]:
        with torch.no_grad(), self._precision:
            yield

    def feed(self, block: np.ndarray) -> Iterator[Tensor]:
        """A chunk at a time, so that what follows does not depend on the blocks either."""
        for start in range(0, len(block), self._chunk_length):
            piece = block[start : start + self._chunk_length]
            self.length += len(piece)
            if len(frames := self._step(piece)):
                yield from frames.split(self.chunk_frames)

    def finish(self, fill: bool) -> Tensor:
        """The remaining frames. Silence may `fill` the last chunk, as it must in sherpa-onnx."""
        encoder = self._model.encoder
        missing = -self.length % self._chunk_length if fill and not encoder.feature_dim else 0
        missing = min(missing, round(_MOST_FILL_SECONDS * encoder.sample_rate))
        return self._step(InputFormat(encoder.sample_rate, encoder.feature_dim).silence(missing), last=True)

    def _step(self, block: np.ndarray, last: bool = False) -> Tensor:
        with self.decoding():
            frames, self._state = self._model.encoder.step(torch.from_numpy(block), self._state, last)
        return frames


class Utterances:
    """Cuts a stream where the model has written nothing for a while, and searches each part as it comes.

    The encoder's state carries on across the cuts.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer, search: Search, pause_seconds: float) -> None:
        self._stream, self._encoder = FrameStream(model, search.chunk_ms or CHUNK_MS), model.encoder
        self._pieces, self._count = tokenizer.pieces, (search.beam or 1) if search.nbest > 1 else 1
        self._pause = max(2, round(pause_seconds / self._encoder.frame_seconds))
        self._project: Callable[[Tensor], Tensor]
        self._search: LiveCtcSearch | LiveTransducerSearch
        if search.method == "transducer" and isinstance(model, TransducerModel):
            self._project, self._search = model.joiner.frame_projection, model.live_search(search)
        else:
            self._project, self._search = _ctc_head(model), LiveCtcSearch(search, self._pieces)
        self._first_frame = 0
        self._restart()

    @property
    def seconds(self) -> float:
        """Of the utterance in progress."""
        return max(
            0.0,
            self._stream.length / self._encoder.sample_rate - self._first_frame * self._encoder.frame_seconds,
        )

    def feed(self, block: np.ndarray) -> list[Chunk]:
        """The stretches that have ended, silent ones too."""
        ended = []
        for frames in self._stream.feed(block):
            with self._stream.decoding():
                self._advance(self._project(frames))
                ended += self._end()
        return ended

    def finish(self) -> Chunk:
        frames = self._stream.finish(fill=True)
        with self._stream.decoding():
            self._advance(self._project(frames))
        best, *others = self._search.best(self._count, ended=True)
        # A token that was written in the silence at the end belongs to the last real frame.
        last = max(1, math.ceil(self.seconds / self._encoder.frame_seconds - 1e-6))
        spans = tuple(
            span._replace(start=min(span.start, last - 1), stop=min(span.stop, last)) for span in best.spans
        )
        self.best = Hypothesis((), 0.0)
        return Chunk(self.seconds, [replace(best, spans=spans), *others])

    def _restart(self) -> None:
        self._search.restart()
        self._frames, self.best = list[Tensor](), Hypothesis((), 0.0)

    def _advance(self, frames: Tensor) -> None:
        if len(frames):
            self._frames += frames.unbind()
            self._search.advance(frames)
            self.best = self._search.best(1, ended=False)[0]

    def _end(self) -> list[Chunk]:
        """The frames after a cut are searched again, since a word may be starting in them."""
        length, frame_seconds = len(self._frames), self._encoder.frame_seconds
        if length - self._written_until(self.best) >= self._pause:
            hypotheses = self._search.best(self._count, ended=True)
            cut = max(length - self._pause // 2, self._written_until(hypotheses[0]))
        elif length * frame_seconds >= _LONGEST_UTTERANCE_SECONDS:
            cut, hypotheses = self._before_last_word()
        else:
            return []
        rest, cut = self._frames[cut:], min(cut, length)
        self._first_frame += cut
        self._restart()
        if rest:
            self._advance(torch.stack(rest))
        return [Chunk(cut * frame_seconds, hypotheses)]

    def _written_until(self, found: Hypothesis) -> int:
        """Spaces do not count, since a model may write one throughout a pause."""
        pairs = zip(reversed(found.tokens), reversed(found.spans), strict=True)
        return next((span.stop for token, span in pairs if self._pieces[token].strip()), 0)

    def _before_last_word(self) -> tuple[int, NBest]:
        tokens, spans = self.best.tokens, self.best.spans
        for index in reversed(range(1, len(tokens))):
            first = self._pieces[tokens[index]][:1]
            # A transducer may write several tokens at one frame, and would write them all again.
            if (first == " " or is_unspaced(first)) and spans[index - 1].start < spans[index].start:
                return spans[index].start, [replace(self.best, tokens=tokens[:index], spans=spans[:index])]
        return len(self._frames), [self.best]


def transcribe_live(
    model: Model, tokenizer: Tokenizer, search: Search, clip: Iterable[np.ndarray]
) -> Transcription:
    """What a listener would have at the end of a clip, which is whole or in blocks."""
    utterances = Utterances(model, tokenizer, search, PAUSE_SECONDS)
    chunks = [chunk for block in _blocks(clip) for chunk in utterances.feed(block)] + [utterances.finish()]
    found = assemble(chunks, tokenizer, model.encoder.frame_seconds, search.nbest)
    return found if search.timestamps else replace(found, words=())


def live_log_probs(model: Model, chunk_ms: float, clip: Iterable[np.ndarray]) -> np.ndarray:
    stream, head = FrameStream(model, chunk_ms), _ctc_head(model)
    frames = [frames for block in _blocks(clip) for frames in stream.feed(block)]
    with stream.decoding():
        return head(torch.cat([*frames, stream.finish(fill=False)])).cpu().numpy()


def chunk_frames(encoder: Encoder, chunk_ms: float) -> int:
    encoder.require_streaming()
    if not 0 < chunk_ms < math.inf:
        raise HarkenError(f"A chunk must last a positive number of milliseconds, not {chunk_ms}.")
    return _whole_frames(chunk_ms, 1000 * encoder.frame_seconds)


@cache
def _whole_frames(chunk_ms: float, frame_ms: float) -> int:
    count = max(1, round(chunk_ms / frame_ms))
    if not math.isclose(count * frame_ms, chunk_ms):
        log.warning(
            f"A frame lasts {frame_ms:g} ms, so chunks are {count * frame_ms:g} ms, not {chunk_ms:g}."
        )
    return count


def _ctc_head(model: Model) -> Callable[[Tensor], Tensor]:
    if not isinstance(head := getattr(model, "head", None), CtcHead):
        raise HarkenError("This model has no CTC head, which this needs. Use one that has.")
    return lambda frames: head(frames).float().log_softmax(-1)


def _blocks(clip: Iterable[np.ndarray]) -> Iterable[np.ndarray]:
    return [clip] if isinstance(clip, np.ndarray) else clip
