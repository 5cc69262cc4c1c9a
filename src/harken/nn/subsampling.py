"""Strided convolutions that shorten the time axis."""

from typing import Literal, cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from harken.nn import fast
from harken.nn.sublayers import Conv2d
from harken.sequences import Packed, Padded, to_device
from harken.spec import Spec

_MOST_ELEMENTS = 2**31 - 1  # A GPU's convolutions index with 32 bits.


class SubsamplingSpec(Spec):
    kind: Literal["plain", "depthwise"] = "depthwise"
    """`depthwise` makes every convolution after the first separable, which is several times cheaper."""
    factor: Literal[1, 2, 4, 8] = 4
    channels: PositiveInt = 32

    def build(self, input_dim: int, output_dim: int, *, spectral: bool) -> "Subsampler":
        return Subsampler(self, input_dim, output_dim, spectral=spectral)


class Subsampler(nn.Module):
    """Turns every `factor` frames into one.

    Output frame t reads input frames `factor * t` to `factor * t + 2 * factor - 2`, so the last one also
    covers the remainder. The input is extended once, with zeros or with the frame `beyond`, and no
    convolution pads in time. Hence no activation needs a mask, and rows can be convolved end to end.

    A spectrum is convolved as an image. Other features have no neighbouring dimensions, and become channels.
    """

    def __init__(self, spec: SubsamplingSpec, input_dim: int, output_dim: int, *, spectral: bool) -> None:
        super().__init__()
        self.factor = spec.factor
        self.frame_shape = (input_dim, 1) if spectral else (1, input_dim)  # Bands and channels.
        bands, channels = self.frame_shape
        width = spec.channels if spectral else output_dim
        kernel, padding = ((3, 3), (0, 1)) if spectral else ((3, 1), (0, 0))
        # The input or the first convolution's output is the largest tensor.
        largest = spec.factor * max(input_dim, (bands + 1) // 2 * width // 2)
        self.most_frames = _MOST_ELEMENTS // largest - 1
        self.convolutions = nn.Sequential()
        for stage in range(spec.factor.bit_length() - 1):
            separable = spec.kind == "depthwise" and stage > 0
            groups = width if separable else 1
            strided = Conv2d(channels, width, kernel, 2, padding, groups=groups)
            self.convolutions.append(_keep_variance(strided, "linear" if separable else "relu"))
            if separable:
                self.convolutions.append(_keep_variance(nn.Conv2d(width, width, 1), "relu"))
            self.convolutions.append(nn.ReLU(inplace=True))
            channels, bands = width, (bands + 1) // 2
        self.projection = _keep_variance(fast.Linear(channels * bands, output_dim), "linear")

    def output_lengths(self, num_frames: Tensor) -> Tensor:
        return num_frames // self.factor

    def forward(self, features: Padded, beyond: Tensor | None = None) -> Packed:
        lengths = self.output_lengths(features.lengths)
        extended = self._extend(features, beyond)
        # Each row keeps one output's worth of frames beyond its own, which parts it from the next.
        strip = Padded(extended, (lengths + 1) * self.factor).pack().data
        strip = functional.pad(strip, (0, 0, 0, 0, 0, fast.filled_length(features, self.factor) - len(strip)))
        step = self.most_frames * self.factor
        pieces = [strip[at : at + step + self.factor] for at in range(0, len(strip) - self.factor, step)]
        parts = [self.projection(subsample(piece, self.convolutions))[: self.most_frames] for piece in pieces]
        frames = torch.cat(parts)
        rows_before = torch.repeat_interleave(lengths)
        kept = to_device(torch.arange(len(rows_before)) + rows_before, frames.device)
        return Packed(frames.index_select(0, kept), lengths)

    def forward_padded(self, features: Padded, beyond: Tensor | None = None) -> Padded:
        frames = self.projection(convolve(self._extend(features, beyond), self.convolutions))
        return Padded(frames, self.output_lengths(features.lengths))

    def step(self, features: Tensor) -> Tensor:
        """(rows, factor * time + factor - 1, features) to (rows, time, dim)."""
        return self.projection(convolve(features.unflatten(2, self.frame_shape), self.convolutions))

    def _extend(self, features: Padded, beyond: Tensor | None) -> Tensor:
        if beyond is None:
            return functional.pad(features.grid(), (0, 0, 0, 2 * self.factor)).unflatten(2, self.frame_shape)
        grid = torch.where(features.mask[..., None], features.data, beyond)
        after = beyond.expand(grid.shape[0], 2 * self.factor, -1)
        return torch.cat([grid, after], 1).unflatten(2, self.frame_shape)


@fast.replaceable
def subsample(image: Tensor, convolutions: nn.Sequential) -> Tensor:
    """(time, bands, channels) to (less time, features)."""
    return convolve(image[None], convolutions)[0]


def convolve(images: Tensor, convolutions: nn.Sequential) -> Tensor:
    """Channels-last throughout, for speed."""
    return convolutions(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(2)


def _keep_variance(layer: nn.Conv2d | nn.Linear, activation: Literal["linear", "relu"]) -> nn.Module:
    """torch's default shrinks the signal in each layer, so the blocks would start on little but biases."""
    nn.init.kaiming_normal_(layer.weight, nonlinearity=activation)
    nn.init.zeros_(cast(Tensor, layer.bias))
    return layer
