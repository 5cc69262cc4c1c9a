"""Runs parts of a model through `torch.compile`, with convolutions written so that it can fuse them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from harken.nn.fast.seam import FastPath
from harken.sequences import Frames, Packed

COMPILED = FastPath("compiled blocks", on=False)
FUSED_CONVOLUTIONS = FastPath("convolutions that the compiler fuses", on=False)
BACKEND: str | Callable[..., object] = "inductor"


@COMPILED.stand_in
def run_block(frames: Packed, block: nn.Module, *context: Any) -> Packed | None:
    """All blocks of a kind share one graph, for every shape."""
    # torch would compile again for each size that is 1, which would not repay it.
    if len(frames) == 1 or frames.width == 1:
        return None
    frames.prepare()
    return _run(_call, frames, block, *context)


@FUSED_CONVOLUTIONS.stand_in
def subsample(image: Tensor, convolutions: nn.Sequential) -> Tensor | None:
    if image.shape[2] > 1 or image.shape[1] == 1 or not convolutions:  # These convolve no spectrum.
        return None
    torch._dynamo.mark_static(image, [1, 2])
    return _run(_subsample, image, convolutions)


def _call(frames: Packed, block: nn.Module, *context: Any) -> Packed:
    return block(frames, *context)


def _run(function: Callable[..., Any], data: Tensor | Packed, module: nn.Module, *context: Any) -> Any:
    if not (COMPILED.on and module.training and torch.is_grad_enabled()):  # Decoding would need more graphs.
        return None
    try:
        return _compile(function)(data, module, *context)
    except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
        COMPILED.give_up(error)
        return None


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo import config
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    config.specialize_float = True  # Rates of dropout are constants.
    config.optimize_ddp = False  # DDP can already work between blocks, so none needs splitting.
    shapes.use_duck_shape = False  # Two sizes that are equal in one batch may differ in the next.
    autograd.cse = False  # What a backward pass below works out again would be kept from the forward pass.
    return torch.compile(function, dynamic=True, fullgraph=True, backend=BACKEND)


@FUSED_CONVOLUTIONS.stand_in
def gated_convolution(halves: Frames, depthwise: nn.Conv2d) -> Tensor | None:
    """As sums over windows, which need no plan and no gaps between rows. Unfused, they would fill memory."""
    if not (isinstance(halves, Packed) and torch.compiler.is_compiling()):
        return None
    taps, rows = depthwise.weight.flatten(1).T.contiguous(), halves.row_numbers
    return WindowSums.apply(functional.glu(halves.data), taps, depthwise.bias, rows, depthwise.padding[1])


def _subsample(image: Tensor, convolutions: nn.Sequential) -> Tensor:
    """The first convolution's output is the largest tensor of a step. This way passes over it least often."""
    first, _, *later = convolutions
    # A product 16 deep: nine taps, the bias and zeros. The bias's gradient then needs no pass of its own.
    patches = functional.pad(torch.cat(_taps(image), -1), (0, 7), value=1)
    image = functional.linear(patches, functional.pad(_taps_and_bias(first), (0, 6)))
    for layer in later:
        if not isinstance(layer, nn.Conv2d):
            continue
        if layer.kernel_size == (1, 1):
            image = functional.linear(image, layer.weight.flatten(1), layer.bias)
        elif layer.groups > 1:
            image = StridedSums.apply(image, _taps_and_bias(layer).T.contiguous())
        else:
            image = layer(image.relu()[None].permute(0, 3, 1, 2))[0].permute(1, 2, 0)
    return image.flatten(1).relu()


def _taps_and_bias(layer: Any) -> Tensor:
    return torch.cat([layer.weight.flatten(1), layer.bias[:, None]], 1)


def _taps(image: Tensor) -> list[Tensor]:
    """What each tap of a 3 x 3 window reads, with a stride of 2 and a band of zeros on each side."""
    frames = 2 * torch.arange((len(image) - 1) // 2, device=image.device)
    bands = torch.arange(-1, image.shape[1] - 1, 2, device=image.device)
    return [_read(image, frames + row, bands + at) for row in range(3) for at in range(3)]


def _read(image: Tensor, frames: Tensor, bands: Tensor) -> Tensor:
    """Zeros beyond its edges. Inductor would make a copy of a padded image."""
    t, b = frames.clamp(0, image.shape[0] - 1), bands.clamp(0, image.shape[1] - 1)
    return image[t[:, None], b].where(((t == frames)[:, None] & (b == bands))[..., None], 0)


class StridedSums(torch.autograd.Function):
    """ReLU, then a subsampler's depthwise convolution. `weight` is (10, channels): taps, then the bias."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(image, weight)
        return sum((tap.relu() * weight[k] for k, tap in enumerate(_taps(image))), weight[9]).to(image.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        image, weight = ctx.saved_tensors
        sums = [(tap.relu() * grad.float()).sum((0, 1)) for tap in _taps(image)]
        frames = torch.arange(image.shape[0], device=grad.device)
        bands = torch.arange(1, image.shape[1] + 1, device=grad.device)
        # An input lies in up to four windows. Those that miss it find a fourth line or column of zeros.
        taps = functional.pad(weight[:9].unflatten(0, (3, 3)), (0, 0, 0, 1, 0, 1))
        total: Any = sum(
            _read(grad, frames // 2 - up, bands // 2 - left)
            * taps[frames[:, None] % 2 + 2 * up, bands % 2 + 2 * left]
            for up in (0, 1)
            for left in (0, 1)
        )
        return total.where(image > 0, 0).to(image.dtype), torch.stack([*sums, grad.float().sum((0, 1))])


class WindowSums(torch.autograd.Function):
    """A depthwise convolution within rows. Autograd's gradient would be made of atomic adds."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, taps: Tensor, bias: Tensor, rows: Tensor, ahead: int) -> Tensor:
        ctx.save_for_backward(data, taps, rows)
        ctx.ahead = ahead
        return ((_windows(data, rows, len(taps), len(taps) - 1 - ahead) * taps).sum(1) + bias).to(data.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, taps, rows = ctx.saved_tensors
        windows = _windows(grad, rows, len(taps), ctx.ahead)
        data_grad = (windows * taps.flip(0)).sum(1).to(data.dtype)
        return data_grad, (windows * data[:, None]).sum(0).flip(0), grad.sum(0, dtype=taps.dtype), None, None


def _windows(data: Tensor, rows: Tensor, size: int, before: int) -> Tensor:
    """(frames, size, dim) in fp32: the frames from `before` each on, with zeros for those of other rows."""
    offsets = torch.arange(size, device=data.device) - before
    wanted = torch.arange(len(data), device=data.device)[:, None] + offsets
    near = wanted.clamp(0, len(data) - 1)
    own = (near == wanted) & (rows[near] == rows[:, None])
    return torch.where(own[..., None], data[near], 0).float()
