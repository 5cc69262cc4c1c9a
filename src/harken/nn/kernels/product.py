"""Matrix products that take the kernel on the CPUs where it is the faster, and torch's own elsewhere."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from harken.nn.kernels import library


class Linear(nn.Linear):
    def forward(self, data: Tensor) -> Tensor:
        # Padded frames have a third axis, and stay on the plain path, which is the reference.
        return linear(data, self.weight, self.bias) if data.ndim == 2 else super().forward(data)


def linear(data: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _takes(data, *weight.shape) and type(weight) in (Tensor, nn.Parameter):
        return LinearProduct.apply(data, weight, bias)
    return functional.linear(data, weight, bias)


def times(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices or two stacks of them, with no gradient."""
    return _product(left, right) if _takes(left, right.shape[-1]) else left @ right


class LinearProduct(torch.autograd.Function):
    """`functional.linear`."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(data, weight)
        return _product(data.flatten(0, -2), weight.T, bias, (*data.shape[:-1], len(weight)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (data, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.flatten(0, -2)
        return (
            _product(grad, weight, shape=data.shape) if needs[0] else None,
            _product(grad.T, data.flatten(0, -2)) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )


def _takes(data: Tensor, *widths: int) -> bool:
    return library.takes(data, math.gcd(*widths)) and library.outruns_torch() and data.numel() > 0


def _product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, shape: tuple[int, ...] | None = None
) -> Tensor:
    (*batch, rows, depth), columns = left.shape, right.shape[-1]
    out = left.new_empty(shape or (*batch, rows, columns))
    sizes = math.prod(batch), rows, depth, columns
    library.call("product", *_as_stored(left), *_as_stored(right), bias, out, *sizes)
    return out


def _as_stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """A contiguous tensor, and whether it is the transpose."""
    if not matrix.is_contiguous() and matrix.mT.is_contiguous():
        return matrix.mT, True
    return matrix.contiguous(), False
