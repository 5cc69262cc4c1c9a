"""What the Conformer, the Transformer and the LSTM share: features, subsampling, then a stack of blocks."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from harken.encoders.base import Encoder, EncoderSpec
from harken.errors import HarkenError
from harken.nn import fast
from harken.nn.attention import Chunks
from harken.nn.augmentation import SpecAugment, other_view
from harken.nn.features import FeaturesSpec
from harken.nn.subsampling import SubsamplingSpec
from harken.sequences import Frames, Packed, Padded, to_device
from harken.spec import Spec

_WHOLE = 2**31  # A chunk size that no clip reaches.


class ChunksSpec(Spec):
    """What attention sees in an encoder that streams."""

    left_seconds: NonNegativeFloat = 1.28
    """Before its own chunk, in each block."""
    shortest_seconds: PositiveFloat = 0.08
    longest_seconds: PositiveFloat = 1.28
    """In training, chunks lie between the two, with each doubling as likely as any other."""
    whole_share: float = Field(0.3, ge=0, le=1)
    """Of the clips in training, which are heard in one piece."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.shortest_seconds > self.longest_seconds:
            raise ValueError(f"shortest_seconds must be at most longest_seconds={self.longest_seconds}.")
        return self

    def draw(self, seed: int, frame_seconds: float) -> int:
        """A clip's chunk size in frames. It follows the clip's seed alone, and so the plan."""
        random = np.random.default_rng([min(seed, other_view(seed)), 4])
        if random.random() < self.whole_share:
            return _WHOLE
        seconds = self.shortest_seconds * (self.longest_seconds / self.shortest_seconds) ** random.random()
        return max(1, round(seconds / frame_seconds))


class NativeEncoderSpec(EncoderSpec):
    features: FeaturesSpec = FeaturesSpec()
    spec_augment: SpecAugment | None = SpecAugment()
    subsampling: SubsamplingSpec = SubsamplingSpec()
    num_layers: PositiveInt = 4
    dim: int = Field(128, gt=0, multiple_of=2)
    dropout: float = Field(0.0, ge=0, lt=1)
    streaming: bool = False
    """Causal convolutions, and attention that is trained on chunks of every size and on whole clips."""
    chunks: ChunksSpec = ChunksSpec()
    has_final_norm: ClassVar[bool] = True
    """Whether a LayerNorm follows the last block."""

    @model_validator(mode="after")
    def _check_streaming(self) -> Self:
        if self.streaming and self.features.normalization != "global":
            raise ValueError(
                "streaming cannot wait for the statistics of a whole utterance. "
                "Set encoder.features.normalization=global."
            )
        if not self.streaming and self.chunks != ChunksSpec():
            raise ValueError("chunks has no effect alone. Set encoder.streaming=true too.")
        return self

    @abstractmethod
    def build_block(self) -> nn.Module:
        """A module from `Frames` to `Frames`, `dim` wide. `StreamingEncoder` asks more of it."""

    def build(self) -> "NativeEncoder":
        return (StreamingEncoder if self.streaming else NativeEncoder)(self)


class NativeEncoder(Encoder):
    exports = True

    def __init__(self, spec: NativeEncoderSpec) -> None:
        super().__init__()
        spectral = spec.features.is_spectral
        self.spec = spec
        self.output_dim = spec.dim
        self.sample_rate = spec.features.sample_rate
        self.frame_seconds = spec.subsampling.factor / spec.features.frames_per_second
        self.feature_dim = None if spectral else spec.features.dim
        self.features = spec.features.build(spec.subsampling.factor)
        self.subsampler = spec.subsampling.build(spec.features.dim, spec.dim, spectral=spectral)
        self.dropout = nn.Dropout(spec.dropout)
        self.blocks = nn.ModuleList(spec.build_block() for _ in range(spec.num_layers))
        self.norm = nn.LayerNorm(spec.dim) if spec.has_final_norm else nn.Identity()
        self.num_taps = spec.num_layers - 1
        self.left_frames = round(spec.chunks.left_seconds / self.frame_seconds)

    def output_lengths(self, num_samples: Tensor) -> Tensor:
        return self.subsampler.output_lengths(self.features.output_lengths(num_samples))

    def calibrate(self, clips: Iterable[Tensor]) -> None:
        self.features.calibrate(clips)

    def forward(self, inputs: Padded, seeds: Sequence[int] | None = None) -> Padded:
        return self.tapped(inputs, seeds, ())[0]

    def tapped(self, inputs: Padded, seeds: Sequence[int] | None, blocks: Sequence[int]) -> list[Padded]:
        seeds = seeds if self.training else None
        return self._encode(inputs, seeds, blocks, self._chunk_sizes(len(inputs), seeds))

    def forward_padded(self, inputs: Padded) -> Padded:
        """Inference with the same weights and no packing: the tests' reference, and what can be exported."""
        return self.after_raw_features(self.features.raw(inputs))

    def after_raw_features(self, raw: Padded) -> Padded:
        """The rest of `forward_padded`, for a runtime that computes the features itself."""
        frames = self.subsampler.forward_padded(self.features.normalize(raw), self._beyond())
        for block in self.blocks:
            frames = block(frames)
        return self._finish(frames)

    def _chunk_sizes(self, num_rows: int, seeds: Sequence[int] | None) -> list[int] | None:
        return None

    def _beyond(self) -> Tensor | None:
        """The feature frame that follows a clip, if not zeros."""
        return None

    def _encode(
        self,
        inputs: Padded,
        seeds: Sequence[int] | None,
        blocks: Sequence[int],
        chunk_sizes: list[int] | None,
    ) -> list[Padded]:
        features = self.features(inputs, seeds)
        if seeds is not None and self.spec.spec_augment:
            features = self.spec.spec_augment.apply(features, seeds, self.spec.features.frames_per_second)
        frames = self.subsampler(features, self._beyond())
        if not len(frames.data):  # Convolutions and LSTMs refuse a batch with no frames at all.
            return [frames.pad()] * (len(blocks) + 1)
        # Under autocast, a residual sum that runs through all the blocks stays in fp32. One that starts anew
        # in each block has too few terms to need that.
        dtype = self._dtype if self.spec.has_final_norm else frames.data.dtype
        frames = frames.with_data(self.dropout(frames.data).to(dtype))
        filled, tapped = fast.fill(frames) if self.training else frames, []
        context = []
        if chunk_sizes:
            sizes = torch.tensor(chunk_sizes + [_WHOLE] * (len(filled) - len(frames)))
            context.append(Chunks(to_device(sizes, frames.device), self.left_frames))
        for number, block in enumerate(self.blocks, 1):
            filled = run_block(filled, block, *context)
            if number in blocks:
                tapped.append(filled)
        return [self._finish(frames.unfilled(each.data)).pad() for each in (*tapped, filled)]

    def _finish(self, frames: Frames) -> Frames:
        return frames.with_data(self.norm(frames.data).to(self._dtype))

    @property
    def _dtype(self) -> torch.dtype:
        return next(self.subsampler.parameters()).dtype


class Stream(NamedTuple):
    """The state of a `StreamingEncoder`."""

    chunk_frames: int
    pending: Tensor
    """The input that the next chunk's features read."""
    skip: int
    """The feature frames at its start that are done."""
    blocks: list[list[Tensor]]
    seen: Tensor
    """(1,): how many of the frames in attention's left context exist yet."""


class StreamingEncoder(NativeEncoder):
    """A chunk waits only for the rest of the subsampler's window, which is `factor - 1` feature frames.

    Its blocks take `Chunks` beside the frames. They have `state_shapes`, for one row's state, which starts as
    zeros, and a `step`.
    """

    streams = True
    blocks: Any

    def __init__(self, spec: NativeEncoderSpec) -> None:
        super().__init__(spec)
        if not hasattr(self.blocks[0], "step"):
            raise HarkenError(
                f"The blocks of a {spec.kind} encoder have no `step`. Leave encoder.streaming out."
            )

    def in_chunks(self, inputs: Padded, chunk_frames: int) -> Padded:
        return self._encode(inputs, None, (), [chunk_frames] * len(inputs))[0]

    def start(self, chunk_frames: int) -> Stream:
        zeros = torch.zeros(0, device=next(self.parameters()).device)
        blocks = [[zeros.new_zeros(1, *shape) for shape in shapes] for shapes in self.state_shapes()]
        return Stream(chunk_frames, zeros, 0, blocks, zeros.new_zeros(1, dtype=torch.int64))

    def state_shapes(self) -> list[list[tuple[int, ...]]]:
        return [block.state_shapes(self.left_frames) for block in self.blocks]

    def step(self, inputs: Tensor, state: Stream, last: bool = False) -> tuple[Tensor, Stream]:
        """A chunk at a time, so that not even the rounding depends on how the input was cut."""
        chunk_frames, pending, skip, blocks, seen = state
        pending = torch.cat([pending, inputs.to(pending.device)])
        factor, hop, lead = self.subsampler.factor, self.features.hop_samples, self.features.lead_samples
        outputs = [pending.new_zeros(0, self.output_dim)]
        while True:
            needed = (skip + (chunk_frames + 1) * factor - 2) * hop + self.features.window_samples - lead
            if len(pending) < needed and not last:
                break
            features = self.features(Padded.from_rows([pending[:needed]])).rows()[0][skip:]
            if not (count := min(chunk_frames, len(features) // factor)):
                break
            if (missing := (count + 1) * factor - 1 - len(features)) > 0:
                features = functional.pad(features, (0, 0, 0, missing))
                if (beyond := self._beyond()) is not None:
                    features[-missing:] = beyond
            frames, blocks, seen = self.advance(features[None, : (count + 1) * factor - 1], blocks, seen)
            outputs.append(frames[0])
            done = skip + count * factor
            skip = min(done, -(-lead // hop))  # A window starts before its frame does.
            pending = pending[(done - skip) * hop :]
        return torch.cat(outputs), Stream(chunk_frames, pending.clone(), skip, blocks, seen)

    def advance(
        self, features: Tensor, states: list[list[Tensor]], seen: Tensor
    ) -> tuple[Tensor, list[list[Tensor]], Tensor]:
        """One chunk of each of a batch of streams, from its normalised features. It can be exported."""
        x, left, new_states = self.subsampler.step(features), self.left_frames, []
        visible = torch.arange(left + x.shape[1], device=x.device) >= left - seen[:, None]
        for block, state in zip(self.blocks, states, strict=True):
            x, new_state = block.step(x, state, visible)
            new_states.append(new_state)
        return self.norm(x).to(self._dtype), new_states, (seen + x.shape[1]).clamp(max=left)

    def _chunk_sizes(self, num_rows: int, seeds: Sequence[int] | None) -> list[int] | None:
        if seeds is not None:
            return [self.spec.chunks.draw(seed, self.frame_seconds) for seed in seeds]
        return [_WHOLE] * num_rows if self.training else None  # So that one compiled graph serves.

    def _beyond(self) -> Tensor | None:
        """A live stream has no end to tell it to write the last word, so a clip's end must not either."""
        return self.features.silence()


@fast.replaceable
def run_block(frames: Packed, block: nn.Module, *context: Any) -> Packed:
    return block(frames, *context)
