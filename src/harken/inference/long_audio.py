"""Runs a model over batches of clips, and over recordings of any length in memory that does not grow."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise, tee
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from harken.audio.splitting import heard_part, lead_in, mark_silence, overlapping_windows, split_at_pauses
from harken.data.loading.clips import InputFormat
from harken.data.loading.plan import device_batches
from harken.decoding.methods import CtcOutput, run_search
from harken.decoding.search import Hypothesis, NBest, Search, Span
from harken.errors import HarkenError
from harken.inference.seeking import Passage
from harken.inference.transcription import Chunk
from harken.models import Model
from harken.nn.fast import unplanned_attention
from harken.nn.weights import decoding_precision
from harken.sequences import Padded
from harken.text.tokenizers import Tokenizer
from harken.text.writing import is_unspaced

T = TypeVar("T")
_WHOLE_WINDOWS = 1.5  # A clip up to this many windows long is heard whole.
_PASSAGE_WINDOWS = 4  # Passages are cut at pauses, so that several can be heard side by side.
_OVERLAP = 0.2
_SILENCE_LOG_PROBABILITY = -30.0
_JOIN_FRAMES = 5
_PAUSE_SECONDS = 1.0


class Hints(NamedTuple):
    """What a clip's row tells the model."""

    language: str | None = None
    prompt: str | None = None


class LongAudio:
    def __init__(self, model: Model, tokenizer: Tokenizer, batch_seconds: float) -> None:
        if not 0 < batch_seconds < math.inf:
            raise HarkenError(f"The batch's seconds must be a positive number, not {batch_seconds}.")
        self._tokenizer, self._frame_seconds = tokenizer, model.encoder.frame_seconds
        self._input_format = InputFormat(model.encoder.sample_rate, model.encoder.feature_dim)
        self._model, self.batch_seconds = model, batch_seconds
        self._rate = model.encoder.sample_rate
        self._is_decoder_alone = "ctc" not in model.heads and "transducer" not in model.heads
        window, limit = round(float(model.window_seconds) * self._rate), model.max_samples
        self.whole_length = min(round(_WHOLE_WINDOWS * window), limit or 2 * window)
        """The longest clip that is heard in one piece."""
        ctc_window = min(window, int(self.whole_length / _WHOLE_WINDOWS))
        self._window = ctc_window if model.ctc_alone else min(window, self.whole_length)
        self._ctc_window = min(ctc_window, model.encoder.max_window_samples or ctc_window)

    def read_start(self, blocks: Iterator[np.ndarray]) -> np.ndarray:
        """The whole clip, or enough of it to show that it is longer than `whole_length`."""
        taken, length = [], 0
        while length <= self.whole_length and (block := next(blocks, None)) is not None:
            taken.append(block)
            length += len(block)
        return taken[0] if len(taken) == 1 else np.concatenate([self._input_format.silence(0), *taken])

    def search(self, blocks: Iterable[np.ndarray], search: Search, hints: Hints) -> Iterator[Chunk]:
        if self._model.ctc_alone:
            pieces, seconds = self._tokenizer.pieces, self._window / self._rate
            for frames in split_between_words(self.log_probs(blocks), pieces, self._frame_seconds, seconds):
                (hypotheses,) = run_search(search, {"ctc": CtcOutput(Padded.from_rows([frames]), pieces)})
                yield Chunk(len(frames) * self._frame_seconds, hypotheses)
            return
        # A translation's words do not come in the order of the speech.
        seeks = self._is_decoder_alone and self._model.has_word_times and search.task != "translate"
        parts = self._cut(blocks, _PASSAGE_WINDOWS * self._window if seeks else self._window)
        if "language" in self._model.search_options and (not hints.language or search.language == "auto"):
            parts, ahead = tee(parts)
            search = self._with_language(search, (clip for _, clip in ahead))
            del ahead  # It would keep every later part in memory.
        for batch in self._batches(parts):
            if seeks:
                yield from self._seek(batch, search, hints)
                continue
            found = self.search_whole([clip for _, clip in batch], search, [hints] * len(batch))
            for (seconds, _), chunk in zip(batch, found, strict=True):
                yield Chunk(seconds, chunk.hypotheses)

    def _seek(self, parts: list[tuple[float, np.ndarray]], search: Search, hints: Hints) -> Iterator[Chunk]:
        timed, pieces = search.model_copy(update={"timestamps": True}), self._tokenizer.pieces
        passages = [Passage(clip, self._rate, self._window, self._frame_seconds, pieces) for _, clip in parts]
        while unfinished := [passage for passage in passages if len(passage.rest)]:
            windows = [passage.next_window() for passage in unfinished]
            found = self.search_whole(windows, timed, [hints] * len(windows))
            for passage, window, chunk in zip(unfinished, windows, found, strict=True):
                passage.take(window, chunk.hypotheses)
        for (seconds, _), passage in zip(parts, passages, strict=True):
            for chunk in passage.chunks or [Chunk(seconds, [Hypothesis((), 0.0)])]:
                untimed = [replace(each, spans=()) for each in chunk.hypotheses]
                yield chunk if search.timestamps else Chunk(chunk.seconds, untimed)

    def search_whole(self, clips: list[np.ndarray], search: Search, hints: Sequence[Hints]) -> list[Chunk]:
        """Search each of `clips` whole. A decoder alone would invent words for silence."""
        parts = [heard_part(clip, self._rate) if self._is_decoder_alone else slice(0, None) for clip in clips]
        heard = [clip[part] for clip, part in zip(clips, parts, strict=True)]
        rows = [row for row, clip in enumerate(heard) if len(clip)]

        def run(inputs: Padded, batch: list[int]) -> list[NBest]:
            languages, prompts = zip(*(hints[rows[index]] for index in batch), strict=True)
            return self._model.search_with_prompts(inputs, search, list(languages), list(prompts))

        found = dict(zip(rows, self._batched([heard[row] for row in rows], run), strict=True))
        chunks = [Chunk(len(clip) / self._rate, [Hypothesis((), 0.0)]) for clip in clips]
        for row, hypotheses in found.items():
            skip = round(parts[row].start / self._rate / self._frame_seconds)
            chunks[row] = Chunk(chunks[row].seconds, [_later(each, skip) for each in hypotheses])
        return chunks

    def search_clips(self, clips: list[np.ndarray], search: Search, hints: Sequence[Hints]) -> list[Chunk]:
        """Zeros at the start, as of a video whose sound begins late, would skew a model's normalisation."""
        frame_length = round(self._frame_seconds * self._rate)
        skips = [lead_in(clip, self._rate) // frame_length for clip in clips]
        rests = [clip[skip * frame_length :] for clip, skip in zip(clips, skips, strict=True)]
        chunks = self.search_whole(rests, search, hints)
        return [
            Chunk(len(clip) / self._rate, [_later(found, skip) for found in chunk.hypotheses])
            for clip, skip, chunk in zip(clips, skips, chunks, strict=True)
        ]

    def _cut(self, blocks: Iterable[np.ndarray], length: int) -> Iterator[tuple[float, np.ndarray]]:
        """Parts of at most `length`, with their seconds. A silent one has no samples."""
        for silent, stretch in self._stretches(blocks):
            if silent:
                yield sum(map(len, stretch)) / self._rate, self._input_format.silence(0)
            else:
                clips = split_at_pauses(stretch, self._rate, length)
                yield from ((len(clip) / self._rate, clip) for clip in clips)

    def _with_language(self, search: Search, clips: Iterator[np.ndarray]) -> Search:
        """A recording has one language, which its first window of sound settles."""
        if not len(start := self.read_start(clips)[: self._window]):
            return search
        (language,) = self._batched([start], lambda inputs, _: self._model.languages_of(inputs, search))
        return search.model_copy(update={"language": language})

    def log_probs(self, blocks: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """CTC's frames for the whole recording, on the host, at most a window's worth at a time."""
        blocks = iter(blocks)
        if len(start := self.read_start(blocks)) <= self.whole_length:
            yield from self.ctc_frames([start])
            return
        frame_length = round(self._frame_seconds * self._rate)
        hop = max(1, int((1 - _OVERLAP) * self._ctc_window / frame_length))
        blank = torch.full((len(self._tokenizer.pieces) + 1,), _SILENCE_LOG_PROBABILITY)
        blank[-1], num_frames, num_samples = 0.0, 0, 0

        def counted(stretch: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
            nonlocal num_samples
            for block in stretch:
                num_samples += len(block)
                yield block

        for silent, stretch in self._stretches(chain([start], blocks)):
            if silent:  # Counting from the start also makes up for the frames that rounding has lost.
                for _ in counted(stretch):
                    yield blank.repeat(count := max(0, num_samples // frame_length - num_frames), 1)
                    num_frames += count
                continue
            windows = overlapping_windows(counted(stretch), self._ctc_window, hop * frame_length)
            for frames in stitch(chain.from_iterable(map(self.ctc_frames, self._batches(windows))), hop):
                num_frames += len(frames)
                yield frames

    def _stretches(self, blocks: Iterable[np.ndarray]) -> Iterator[tuple[bool, Iterator[np.ndarray]]]:
        """Those with something to hear, and the silent ones between them."""
        for silent, marked in groupby(mark_silence(blocks, self._rate), key=itemgetter(0)):
            yield silent, map(itemgetter(1), marked)

    def ctc_frames(self, clips: list[np.ndarray]) -> list[Tensor]:
        return self._batched(clips, lambda inputs, _: self._model.ctc_log_probs(inputs).to("cpu").rows())

    @torch.no_grad()
    def _batched(self, clips: list[np.ndarray], run: Callable[[Padded, list[int]], Sequence[T]]) -> list[T]:
        """In batches of like length. `run` gets one on the model's device, and its positions in `clips`."""
        device, results = next(self._model.parameters()).device, dict[int, T]()
        seconds = np.array([len(clip) for clip in clips]) / self._rate
        for indices in device_batches(seconds.clip(self._model.encoder.min_cost_seconds), self.batch_seconds):
            rows = indices.tolist()
            inputs = Padded.from_rows([torch.from_numpy(clips[row]) for row in rows]).to(device)
            with decoding_precision(self._model), unplanned_attention():
                results.update(zip(rows, run(inputs, rows), strict=True))
        return [results[row] for row in range(len(clips))]

    def _batches(self, clips: Iterator[T]) -> Iterator[list[T]]:
        while batch := list(islice(clips, max(1, int(self.batch_seconds * self._rate / self._window)))):
            yield batch


def _later(found: Hypothesis, frames: int) -> Hypothesis:
    spans = tuple(Span(start + frames, stop + frames, best) for start, stop, best in found.spans)
    return replace(found, spans=spans)


def stitch(windows: Iterable[Tensor], hop: int) -> Iterator[Tensor]:
    """Each frame once. `windows` are (frames, classes), and start `hop` frames apart.

    Two windows may place a token a frame apart, and a join there would lose or double it. So the join is
    where both hear blanks, away from their edges.
    """
    previous, done = None, 0
    for window in windows:
        if previous is not None:
            overlap = min(len(previous) - hop, len(window))
            first, last = overlap // 4, overlap - overlap // 4
            blanks = previous[hop + first : hop + last, -1] + window[first:last, -1]
            join = 0
            if width := min(_JOIN_FRAMES, len(blanks)):
                join = first + int(functional.avg_pool1d(blanks[None], width, 1).argmax()) + width // 2
            yield previous[done : hop + join]
            done = join
        previous = window
    if previous is not None:
        yield previous[done:]


def split_between_words(
    stream: Iterable[Tensor], pieces: Sequence[str], frame_seconds: float, seconds: float
) -> Iterator[Tensor]:
    """Stretches of up to about `seconds`. A pause always ends one, as models write no space there."""
    starts_word = [piece.startswith(" ") or is_unspaced(piece[0]) for piece in pieces]
    length, pause = round(seconds / frame_seconds), max(2, round(_PAUSE_SECONDS / frame_seconds))
    held = None
    for frames in stream:
        held = frames if held is None else torch.cat([held, frames])
        while cut := _next_cut(held.argmax(-1).tolist(), starts_word, length, pause):
            yield held[:cut]
            held = held[cut:]
    if held is not None:
        yield held


def _next_cut(classes: list[int], starts_word: list[bool], length: int, pause: int) -> int | None:
    spoken = [frame for frame, best in enumerate(classes) if best < len(starts_word)]
    gaps = [(a, b) for a, b in pairwise(spoken) if b > a + 1 or classes[a] != classes[b]]
    gaps = [(a, b) for a, b in gaps if a < 1.5 * length]
    if long_gap := next(((a, b) for a, b in gaps if b - a > pause), None):
        return long_gap[0] + 1 + pause // 2
    if len(classes) <= 1.5 * length:
        return None
    if not spoken or spoken[0] > length // 2:
        return (spoken[0] if spoken else len(classes)) - min(pause, length // 4)
    if len(classes) - spoken[-1] > pause:
        return spoken[-1] + 1 + pause // 2
    late = [(a, b) for a, b in gaps if b > length // 2]
    choices = [(a, b) for a, b in late if starts_word[classes[b]]]
    if not choices and len(classes) < 4 * length:
        return None
    before, after = max(choices or late or [(length, length)], key=lambda gap: gap[1] - gap[0])
    return (before + after + 1) // 2
