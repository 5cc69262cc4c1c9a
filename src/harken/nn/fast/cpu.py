"""The CPU's stand-ins, which call the C++ in `kernels/`. They leave padded frames, the reference, alone.

Their arithmetic is in fp32. Under autocast, the products between them are torch's, in bf16.
"""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from harken.nn.fast import library
from harken.nn.fast.library import KERNELS, Array, call, draw_seed, takes
from harken.sequences import Frames, Packed

if TYPE_CHECKING:
    from harken.nn.attention import Chunks

_PARTS = 64  # Of a weight's gradient. A fixed number keeps their sum the same on any number of threads.
_CHUNK_FRAMES = 12  # Their windows fit the cache.


@KERNELS.stand_in
def rotary_attention(qkv: Frames, turns: Tensor, dropout: float, chunks: "Chunks | None") -> Tensor | None:
    fuses = isinstance(qkv, Packed) and takes(qkv.data)
    return PackedAttention.apply(qkv.data.float(), qkv, dropout, chunks, turns, None, None) if fuses else None


@KERNELS.stand_in
def relative_attention(
    qkv: Frames, distances: Tensor, biases: Tensor, dropout: float, chunks: "Chunks | None"
) -> Tensor | None:
    if isinstance(qkv, Packed) and takes(qkv.data):
        positions = None, distances.float(), biases.float()
        return PackedAttention.apply(qkv.data.float(), qkv, dropout, chunks, *positions)
    return None


@KERNELS.stand_in
def silu_dropout(data: Tensor, rate: float) -> Tensor | None:
    return SiluDropout.apply(data, rate) if data.ndim == 2 and takes(data, data.shape[1]) else None


@KERNELS.stand_in
def add_dropout(base: Tensor, change: Tensor, scale: float, rate: float) -> Tensor | None:
    fuses = rate and change.ndim == 2 and takes(base) and takes(change, change.shape[1])
    return AddDropout.apply(base, change, scale, rate) if fuses else None


@KERNELS.stand_in
def gated_convolution(halves: Frames, depthwise: nn.Conv2d) -> Tensor | None:
    """torch builds its own convolution anew for every length, and is slow on one long row."""
    if isinstance(halves, Packed) and takes(halves.data, depthwise.groups):
        ahead = depthwise.padding[1]
        return GatedConvolution.apply(halves.data.float(), *_in_fp32(depthwise), halves.starts, ahead)
    return None


@KERNELS.stand_in
def subsample(image: Tensor, convolutions: nn.Sequential) -> Tensor | None:
    layers = [layer for layer in convolutions if isinstance(layer, nn.Conv2d)]  # Each branch has its ReLU.
    spectral = layers and layers[0].kernel_size == (3, 3)
    if not (spectral and not image.requires_grad and takes(image, layers[0].out_channels)):
        return None
    if torch.is_autocast_enabled("cpu") and len(layers) > 1 and layers[1].groups == 1:
        return None  # Plain subsampling is mostly products, which torch makes faster in bf16.
    for layer in layers:
        if layer.groups == layer.in_channels:
            image = StridedConvolution.apply(image.float(), *_in_fp32(layer))
        elif layer.kernel_size == (1, 1):
            mixed = linear(image.flatten(0, 1), layer.weight.flatten(1), layer.bias)
            image = mixed.relu().unflatten(0, image.shape[:2])
        else:
            image = DenseConvolution.apply(image, *_in_fp32(layer))
    return image.flatten(1)


def _in_fp32(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.weight.float(), layer.bias.float()


class Linear(nn.Linear):
    """It takes the product kernel on the CPUs where that is the faster, and torch's own elsewhere."""

    def forward(self, data: Tensor) -> Tensor:
        # Padded frames, which are the reference, have a third axis.
        return linear(data, self.weight, self.bias) if data.ndim == 2 else super().forward(data)


def linear(data: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    fits = bias is None or (bias.dtype == weight.dtype and takes(bias) and bias.shape == weight.shape[:1])
    # The backward pass makes products as wide as the input.
    if _takes_product(data, weight.T) and takes(weight, weight.shape[1]) and fits:
        return LinearProduct.apply(data, weight, bias if bias is None else bias.contiguous())
    return functional.linear(data, weight, bias)


def times(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, with no gradient."""
    fits = left.shape[:-2] == right.shape[:-2] and _takes_product(left, right)
    return _product(left, right) if fits else left @ right


class PackedAttention(torch.autograd.Function):
    """(frames, 3, heads, head dim) to (frames, heads * head dim).

    `positions` are rotary turns, or else relative distances and biases. attention.cpp has their shapes.
    """

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, rows: Packed, rate: float, chunks: "Chunks | None", *positions: Tensor | None
    ) -> Tensor:
        frames, _, heads, dim = qkv.shape
        tensors = qkv.contiguous(), *positions
        ctx.save_for_backward(*tensors)
        ctx.settings = rows.starts, len(rows), heads, dim, rows.width, float(rate), draw_seed(rate)
        ctx.settings += chunks or (None, 0)
        call("attention", *tensors, *ctx.settings, out := qkv.new_empty(frames, heads * dim))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, _, *shared = tensors = ctx.saved_tensors
        qkv_grad, num_rows = torch.empty_like(qkv), ctx.settings[1]
        by_row = [None if tensor is None else qkv.new_zeros(num_rows, *tensor.shape) for tensor in shared]
        call("attention_backward", *tensors, *ctx.settings, grad.contiguous(), qkv_grad, *by_row)
        return qkv_grad, None, None, None, None, *(None if part is None else part.sum(0) for part in by_row)


class SiluDropout(torch.autograd.Function):
    """`dropout(silu(data), rate)`."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, rate: float) -> Tensor:
        data, ctx.mask = data.contiguous(), (float(rate), draw_seed(rate))
        ctx.save_for_backward(data)
        call("silu_dropout", Array(data), Array(out := torch.empty_like(data)), data.numel(), *ctx.mask)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (data,) = ctx.saved_tensors
        out = torch.empty_like(data)
        call("silu_dropout_backward", Array(data), Array(grad), Array(out), data.numel(), *ctx.mask)
        return out, None


class AddDropout(torch.autograd.Function):
    """`base + scale * dropout(change, rate)`, for two tensors of one shape."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, change: Tensor, scale: float, rate: float) -> Tensor:
        ctx.settings = change.numel(), float(scale), float(rate), draw_seed(rate)
        out, ctx.dtype = base.new_empty(change.shape), change.dtype
        call("add_dropout", Array(base.expand_as(change)), Array(change), Array(out), *ctx.settings)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        out = grad.new_empty(grad.shape, dtype=ctx.dtype)
        call("add_dropout", Array(None), Array(grad), Array(out), *ctx.settings)
        return grad, out, None, None


class GatedConvolution(torch.autograd.Function):
    """GLU, then a depthwise convolution within each row: (frames, 2 * dim) to (frames, dim)."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, weight: Tensor, bias: Tensor, starts: Tensor, ahead: int) -> Tensor:
        data, weight = data.contiguous(), weight.contiguous()
        ctx.save_for_backward(data, weight)
        ctx.shape = starts, len(starts) - 1, len(weight), weight.shape[-1], ahead
        out = data.new_empty(len(data), len(weight))
        call("gated_convolution", data, weight, bias, out, *ctx.shape)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, weight = ctx.saved_tensors
        grads = torch.empty_like(data), torch.empty_like(weight), weight.new_empty(len(weight))
        call("gated_convolution_backward", data, weight, grad.contiguous(), *grads, *ctx.shape)
        return *grads, None, None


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
        image_grad = torch.empty_like(image) if out is None else None
        parts = taps.new_zeros(_PARTS, *taps.shape)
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


class LinearProduct(torch.autograd.Function):
    """`functional.linear`, on a matrix."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(data, weight)
        return _product(data, weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (data, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(grad, weight) if needs[0] else None,
            _product(grad.T, data) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )


def _takes_product(left: Tensor, right: Tensor) -> bool:
    """Whatever does not fit is left to torch, which raises where the kernel would read out of bounds."""
    return (
        left.dtype == right.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and takes(left)
        and takes(right, right.shape[-1])
        and min(left.ndim, right.ndim) >= 2
        and left.shape[-1] == right.shape[-2]
        and left.numel() * right.numel() > 0
        and library.outruns_torch(min(*left.shape[-2:], right.shape[-1]))
    )


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    (*batch, rows, depth), columns = left.shape, right.shape[-1]
    out = left.new_empty(*batch, rows, columns)
    sizes = math.prod(batch), rows, depth, columns
    call("product", *_as_stored(left), *_as_stored(right), bias, out, *sizes)
    return out


def _as_stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """A contiguous tensor, and whether it is the transpose."""
    if not matrix.is_contiguous() and matrix.mT.is_contiguous():
        return matrix.mT, True
    return matrix.contiguous(), False
