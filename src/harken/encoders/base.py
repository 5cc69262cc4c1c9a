"""The contract that every encoder keeps. `harken.testing.check_encoder` tests it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harken.errors import HarkenError
from harken.registry import Registry
from harken.sequences import Padded
from harken.spec import Spec


@dataclass(frozen=True)
class Head:
    """A pretrained CTC output layer: a row for each piece, then one for the blank."""

    pieces: list[str]
    weight: Tensor
    bias: Tensor


class Encoder(nn.Module, ABC):
    """Turns speech into frames, front end included. A row's output never depends on its batch mates."""

    output_dim: int
    sample_rate: int
    """Input steps a second."""
    frame_seconds: float
    """The time from one output frame to the next."""
    max_samples: int | None = None
    """The longest input, if there is a limit."""
    max_window_samples: int | None = None
    """The most of a long recording that it should hear at once, if it does worse with more."""
    feature_dim: int | None = None
    """The width of the input, when it is precomputed features and not samples."""
    min_cost_seconds = 0.0
    """A shorter clip costs as much as one this long, because the encoder pads it."""
    exports = False
    """Whether it has a `forward_padded`, which `torch.export` can trace for any lengths."""
    head: Head | None = None
    """The CTC output layer that a pretrained encoder came with."""
    num_taps = 0
    """`tapped` can give the frames after each of this many blocks, counted from 1."""
    streams = False
    """Whether it has `in_chunks`, `start` and `step`, and so can listen live."""

    @abstractmethod
    def output_lengths(self, num_samples: Tensor) -> Tensor:
        """The lengths that `forward` gives for inputs of these lengths."""

    @abstractmethod
    def forward(self, inputs: Padded, seeds: Sequence[int] | None = None) -> Padded:
        """(rows, frames, output_dim). In training, `seeds` fix each row's augmentation."""

    def tapped(self, inputs: Padded, seeds: Sequence[int] | None, blocks: Sequence[int]) -> list[Padded]:
        """The frames after each of `blocks`, and then the output."""
        return [self(inputs, seeds)]

    def require_streaming(self) -> None:
        if not self.streams:
            raise HarkenError(
                "This model hears only whole clips, and cannot stream. Leave the chunk size out, or train a "
                "Conformer, Transformer or LSTM with encoder.streaming=true."
            )

    def in_chunks(self, inputs: Padded, chunk_frames: int) -> Padded:
        """As `forward`, but no frame hears the audio of a later chunk. It is what `step` must give."""
        raise NotImplementedError

    def start(self, chunk_frames: int) -> Any:
        """The state of a stream that has had no input."""
        raise NotImplementedError

    def step(self, inputs: Tensor, state: Any, last: bool = False) -> tuple[Tensor, Any]:
        """The (frames, output_dim) of each chunk that any number of further input steps complete.

        With `last` it gives all that remain. It returns a new state, whose size does not grow.
        """
        raise NotImplementedError

    def frozen_part(self) -> Callable[[Padded], Padded] | None:
        """All that lies between the input and the first weight that trains, if that is worth caching."""
        return None if any(weight.requires_grad for weight in self.parameters()) else self

    def after_frozen_part(self, frames: Padded, seeds: Sequence[int] | None) -> Padded:
        return frames

    def calibrate(self, clips: Iterable[Tensor]) -> None:
        """Called before training with some of the training clips, which are read only if they are used."""


class EncoderSpec(Spec, ABC):
    kind: str
    frozen: bool = False
    allow_padding_leak: bool = False
    """Trains an encoder whose frames for a clip depend on the batch, which is otherwise refused."""

    @abstractmethod
    def build(self) -> Encoder: ...

    @property
    def skips_weights(self) -> bool:
        """Whether a step may leave some trainable weight without a gradient."""
        return False

    @property
    def fits_characters(self) -> bool:
        """Whether ordinary speech gives it more frames than the text has characters."""
        return True

    def head_pieces(self) -> list[str] | None:
        """The vocabulary of the encoder's `head`, if it has one."""
        return None

    def native_spec(self) -> "EncoderSpec | None":
        """That of a native encoder with the same layers, on which the fast paths can be tried."""
        return None


ENCODERS: Registry[EncoderSpec] = Registry("encoder")


class ClipByClip(nn.Module):
    """Runs `module` on each clip alone, so that it sees no padding and no batch mate.

    Both take (rows, time, ...) data and their lengths, and return the same, as `torchaudio.models.Conformer`
    does. Lengths come back on the host, as `Padded` wants them.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, data: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        frames = Padded.from_rows([self._alone(clip) for clip in Padded(data, lengths.cpu()).rows()])
        return frames.data, frames.lengths

    def _alone(self, clip: Tensor) -> Tensor:
        # Few modules take an empty clip, so it runs as one step. BatchNorm cannot learn from one step.
        steps = clip if len(clip) else clip.new_zeros(1, *clip.shape[1:])
        modules = self.modules() if len(steps) == 1 else []
        norms = [each for each in modules if isinstance(each, nn.BatchNorm1d) and each.training]
        for norm in norms:
            norm.eval()
        frames, length, *_ = self.module(steps[None], torch.tensor([len(steps)], device=clip.device))
        for norm in norms:
            norm.train()
        return frames[0, : int(length) if len(clip) else 0]
