"""The parts of an encoder's block besides attention: feed-forward, convolution and the residual sum."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from harken.nn import fast
from harken.sequences import Frames, Padded


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.input = fast.Linear(dim, hidden_dim)
        self.activation = SiluDropout(dropout)
        self.output = fast.Linear(hidden_dim, dim)

    def forward(self, data: Tensor) -> Tensor:
        return self.output(self.activation(self.input(data)))


class SiluDropout(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, data: Tensor) -> Tensor:
        return silu_dropout(data, self.dropout if self.training else 0.0)


class Residual(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, base: Tensor, change: Tensor, scale: float = 1.0) -> Tensor:
        return add_dropout(base, change, scale, self.dropout if self.training else 0.0)


@fast.replaceable
def silu_dropout(data: Tensor, rate: float) -> Tensor:
    return functional.dropout(functional.silu(data), rate, training=bool(rate))


@fast.replaceable
def add_dropout(base: Tensor, change: Tensor, scale: float, rate: float) -> Tensor:
    return base.add(functional.dropout(change, rate, training=bool(rate)), alpha=scale)


class Convolution(nn.Module):
    """With LayerNorm, no statistic spans a batch."""

    def __init__(self, dim: int, kernel_size: int, batch_norm: bool = False, causal: bool = False) -> None:
        super().__init__()
        self.input = fast.Linear(dim, 2 * dim)
        # Two-dimensional, because only that has a channels-last kernel, which needs no transposed copy.
        padding = 0, 0 if causal else kernel_size // 2
        self.depthwise = Conv2d(dim, dim, (1, kernel_size), padding=padding, groups=dim)
        self.norm: nn.Module = FrameBatchNorm(dim) if batch_norm else nn.LayerNorm(dim)
        self.output = fast.Linear(dim, dim)

    def forward(self, frames: Frames) -> Tensor:
        mixed = gated_convolution(frames.with_data(self.input(frames.data)), self.depthwise)
        mixed = self.norm(mixed, frames.real) if isinstance(self.norm, FrameBatchNorm) else self.norm(mixed)
        return self.output(functional.silu(mixed))

    def step(self, chunk: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        """A causal one on a (rows, time, dim) chunk. `past` holds the gated frames before it."""
        gated = torch.cat([past, functional.glu(self.input(chunk))], 1)
        mixed = self.norm(_convolve(gated, self.depthwise))
        return self.output(functional.silu(mixed)), gated[:, chunk.shape[1] :]


@fast.replaceable
def gated_convolution(halves: Frames, depthwise: nn.Conv2d) -> Tensor:
    """GLU, then a depthwise convolution within each row. It reads as far ahead as `depthwise` pads."""
    ahead = int(depthwise.padding[1])
    gap = depthwise.kernel_size[1] - 1 - ahead

    def convolve(grid: Tensor) -> Tensor:
        return _convolve(grid if gap == ahead else functional.pad(grid, (0, 0, gap, 0)), depthwise)

    data = functional.glu(halves.data)
    if isinstance(halves, Padded):
        return convolve(halves.with_data(data).grid())
    # Packed rows become one long row, with enough zeros between the clips that none hears the next.
    places = torch.arange(len(data), device=data.device) + gap * halves.row_numbers
    strip = data.new_zeros(fast.common_length(len(data) + gap * len(halves), data.device), data.shape[1])
    return convolve(strip.index_copy_(0, places, data)[None]).squeeze(0).index_select(0, places)


def _convolve(grid: Tensor, depthwise: nn.Conv2d) -> Tensor:
    return depthwise(grid[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1)


class FrameBatchNorm(nn.BatchNorm1d):
    """BatchNorm over the last axis. Training runs packed, so its statistics are those of valid frames."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, data: Tensor, real: Tensor | None = None) -> Tensor:
        if self.training and real is not None:
            return self._among(data.to(self.weight.dtype), real[:, None]).to(data.dtype)
        frames = data.flatten(0, -2)
        if self.training and len(frames) > 1:
            return super().forward(frames).view_as(data)
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(frames, *statistics, self.weight, self.bias, eps=self.eps).view_as(data)

    def _among(self, frames: Tensor, real: Tensor) -> Tensor:
        """With the statistics of the real frames, and not of the filler."""
        count = real.sum()
        mean = frames.where(real, 0).sum(0) / count
        variance = (frames - mean).where(real, 0).square().sum(0) / count
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
            self.num_batches_tracked.add_(1)
        return (frames - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias


class FixedBatchNorm(nn.Module):
    """BatchNorm with the statistics of a pretrained model, in training too. Its scale and shift can learn."""

    mean: Tensor
    variance: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.zeros(dim))
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("variance", torch.ones(dim))

    def forward(self, data: Tensor) -> Tensor:
        scale = self.weight * (self.variance + 1e-5).rsqrt()
        return torch.addcmul(self.bias - self.mean * scale, data, scale)


class Conv2d(nn.Conv2d):
    """Under a CPU's autocast, a depthwise one stays in fp32.

    On an AMD Zen 4, oneDNN never finishes building some bf16, channels-last depthwise kernels, such as that
    of 16 channels and 31 taps (torch 2.14). They do too little arithmetic to gain by 16 bits anyway.
    """

    def forward(self, image: Tensor) -> Tensor:
        if self.groups > 1 and image.is_cpu and torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                bias = None if self.bias is None else self.bias.float()
                return self._conv_forward(image.float(), self.weight.float(), bias)
        return super().forward(image)
