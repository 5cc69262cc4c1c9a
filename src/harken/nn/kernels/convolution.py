"""The encoders' convolutions. torch builds its own anew for every length, and is slow on one long row."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from harken.nn.kernels.library import call
from harken.nn.kernels.product import times

_PARTS = 64  # Of a weight's gradient. A fixed number keeps their sum the same on any number of threads.
_CHUNK_FRAMES = 12  # Their windows fit the cache.


class GatedConvolution(torch.autograd.Function):
    """GLU, then a centred depthwise convolution within each row: (frames, 2 * dim) to (frames, dim)."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, weight: Tensor, bias: Tensor, starts: Tensor) -> Tensor:
        data, weight = data.contiguous(), weight.contiguous()
        ctx.save_for_backward(data, weight)
        ctx.shape = starts, len(starts) - 1, len(weight), weight.shape[-1]
        call(
            "gated_convolution", data, weight, bias, out := data.new_empty(len(data), len(weight)), *ctx.shape
        )
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, weight = ctx.saved_tensors
        grads = torch.empty_like(data), torch.empty_like(weight), weight.new_empty(len(weight))
        call("gated_convolution_backward", data, weight, grad.contiguous(), *grads, *ctx.shape)
        return *grads, None


class StridedConvolution(torch.autograd.Function):
    """3 x 3 with a stride of 2, padded in bands alone, over (frames, bands, channels).

    On one channel it is a subsampler's first convolution, with its ReLU, and gives its input no gradient.
    On more it is depthwise.
    """

    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        image, taps = image.contiguous(), torch.cat([weight.flatten(1).T, bias[None]])
        frames, bands, first = len(image), image.shape[1], image.shape[2] == 1
        out = image.new_empty((frames - 1) // 2, (bands + 1) // 2, len(bias))
        call("strided_convolution", image, taps, out, len(out), bands, len(bias), first)
        ctx.save_for_backward(image, taps, out if first else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        image, taps, out = ctx.saved_tensors
        image_grad, parts = (
            torch.empty_like(image) if out is None else None,
            taps.new_zeros(_PARTS, *taps.shape),
        )
        shape = _PARTS, *image.shape[:2], taps.shape[1]
        call("strided_convolution_backward", image, taps, out, grad.contiguous(), image_grad, parts, *shape)
        taps_grad = parts.sum(0)
        return image_grad, taps_grad[:9].T.reshape(-1, 1, 3, 3).contiguous(), taps_grad[9]


class DenseConvolution(torch.autograd.Function):
    """The same window across all channels, with its ReLU. The weight's gradient is a matrix product."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = _channels_last(functional.conv2d(_channels_first(image), weight, bias, 2, (0, 1)).relu_())
        ctx.save_for_backward(image, weight, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        image, weight, out = ctx.saved_tensors
        grad = torch.ops.aten.threshold_backward(grad, out, 0)
        total = weight.new_zeros(len(weight), weight[0].numel())
        for start in range(0, len(grad), _CHUNK_FRAMES):
            piece = functional.pad(image[2 * start : 2 * (start + _CHUNK_FRAMES) + 1], (0, 0, 1, 1))
            windows = piece.unfold(0, 3, 2).unfold(1, 3, 2).movedim(2, -1).flatten(2).flatten(0, 1)
            total += times(grad[start : start + _CHUNK_FRAMES].flatten(0, 1).T, windows)
        geometry = [2, 2], [0, 1], [1, 1], False, [0, 0], 1
        image_grad = torch.ops.aten.convolution_backward(
            _channels_first(grad), _channels_first(image), weight, None, *geometry, [True, False, False]
        )[0]
        weight_grad = total.unflatten(1, (3, 3, -1)).movedim(-1, 1).contiguous()
        return _channels_last(image_grad), weight_grad, grad.sum((0, 1))


def _channels_first(image: Tensor) -> Tensor:
    return image[None].permute(0, 3, 1, 2)


def _channels_last(batch: Tensor) -> Tensor:
    return batch[0].permute(1, 2, 0)
