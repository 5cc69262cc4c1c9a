"""Dropout, fused with the activation before it or the residual sum after it. No mask is stored."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harken.nn.kernels.library import call, draw_seed


class SiluDropout(torch.autograd.Function):
    """`dropout(silu(data), rate)`."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, rate: float) -> Tensor:
        data, ctx.mask = data.contiguous(), (float(rate), draw_seed(rate))
        ctx.save_for_backward(data)
        call("silu_dropout", data, out := torch.empty_like(data), data.numel(), *ctx.mask)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (data,) = ctx.saved_tensors
        out = torch.empty_like(data)
        call("silu_dropout_backward", data, grad.contiguous(), out, data.numel(), *ctx.mask)
        return out, None


class AddDropout(torch.autograd.Function):
    """`base + scale * dropout(change, rate)`, for two tensors of one shape."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, change: Tensor, scale: float, rate: float) -> Tensor:
        ctx.settings = change.numel(), float(scale), float(rate), draw_seed(rate)
        out = change.new_empty(change.shape)
        call("add_dropout", base.expand_as(change).contiguous(), change.contiguous(), out, *ctx.settings)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        call("add_dropout", None, grad.contiguous(), out := grad.new_empty(grad.shape), *ctx.settings)
        return grad, out, None, None
