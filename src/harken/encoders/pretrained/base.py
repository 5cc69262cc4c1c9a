"""What the wrappers of pretrained encoders share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from harken.encoders.base import Encoder
from harken.sequences import Padded

if TYPE_CHECKING:
    from harken.encoders.pretrained.spec import PretrainedEncoderSpec


class PretrainedEncoder(Encoder):
    """Gives each clip the frames that transformers gives it alone."""

    def __init__(self, network: Any, extractor: Any, spec: "PretrainedEncoderSpec") -> None:
        super().__init__()
        self.network, self.extractor, self.spec = network, extractor, spec
        self.sample_rate = extractor.sampling_rate

    @abstractmethod
    def convolutions(self) -> nn.Module:
        """The layers nearest to the audio, which fine-tuning usually leaves frozen."""

    @abstractmethod
    def layers(self) -> nn.Module:
        """The transformer layers."""

    @abstractmethod
    def encode(self, inputs: Padded, seeds: Sequence[int] | None) -> Padded:
        """As `forward`, for clips that each give at least one frame."""

    def forward(self, inputs: Padded, seeds: Sequence[int] | None = None) -> Padded:
        audible = self.output_lengths(inputs.lengths).nonzero()[:, 0].tolist()
        rows = [torch.zeros(0, self.output_dim, device=inputs.data.device)] * len(inputs)
        if audible:
            frames = self.encode(inputs.select(audible), seeds and [seeds[row] for row in audible])
            for row, encoded in zip(audible, frames.rows(), strict=True):
                rows[row] = encoded.float()
        return Padded.from_rows(rows)

    def augment(self, frames: Padded, seeds: Sequence[int] | None, frames_per_second: float) -> Padded:
        if self.training and seeds and self.spec.spec_augment:
            return self.spec.spec_augment.apply(frames, seeds, frames_per_second)
        return frames
