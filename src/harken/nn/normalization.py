"""Normalisation that never sees padding."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from harken.sequences import Padded

_VARIANCE_FLOOR = 1e-3


def by_utterance(features: Padded) -> Padded:
    """Centre each dimension and scale the whole, by each utterance's own valid frames.

    One scale serves all dimensions: a scale for each would blow up the empty bands of telephone speech.
    """
    counts = features.mask.sum(1).clamp(min=1)[:, None, None]
    centred = features.with_data(features.data - features.grid().sum(1, keepdim=True) / counts).grid()
    variance = centred.square().mean(2, keepdim=True).sum(1, keepdim=True) / counts
    return features.with_data(centred * (variance + _VARIANCE_FLOOR).rsqrt())


class GlobalStatistics(nn.Module):
    """The training set's mean and variance in each dimension. They are saved with the model."""

    mean: Tensor
    variance: Tensor
    num_frames: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("variance", torch.ones(dim))
        self.register_buffer("num_frames", torch.tensor(0))

    def fit(self, clips: Iterable[Tensor]) -> None:
        """Only once: weights that were trained on one scale mean nothing on another."""
        if self.num_frames:
            return
        sums = torch.zeros(2, len(self.mean), dtype=torch.float64)
        for frames in clips:
            sums += torch.stack([frames.double().sum(0), frames.double().square().sum(0)])
            self.num_frames += len(frames)
        if self.num_frames:
            mean, mean_square = sums / self.num_frames
            self.mean.copy_(mean)
            self.variance.copy_(mean_square - mean.square())

    def forward(self, features: Padded) -> Padded:
        return features.with_data((features.data - self.mean) * (self.variance + _VARIANCE_FLOOR).rsqrt())


class FrameBatchNorm(nn.BatchNorm1d):
    """BatchNorm over the last axis. Training runs packed, so its statistics are those of valid frames."""

    def forward(self, data: Tensor) -> Tensor:
        frames = data.flatten(0, -2)
        if self.training and len(frames) > 1:
            return super().forward(frames).view_as(data)
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(frames, *statistics, self.weight, self.bias, eps=self.eps).view_as(data)


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Those of every BatchNorm. They belong with the weights, though no gradient reaches them."""
    return {
        name: value
        for name, value in model.named_buffers()
        if name.endswith((".running_mean", ".running_var"))
    }
