"""Self-attention within packed rows, with positions and dropout."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harken.nn.kernels.library import call, draw_seed


class PackedAttention(torch.autograd.Function):
    """(frames, 3, heads, head dim) to (frames, heads * head dim).

    Rotary positions give `turns`, and relative ones `distances` and `biases`. attention.cpp has their shapes.
    """

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        turns: Tensor | None,
        distances: Tensor | None,
        biases: Tensor | None,
        starts: Tensor,
        width: int,
        rate: float,
    ) -> Tensor:
        frames, _, heads, dim = qkv.shape
        tensors = qkv.contiguous(), turns, distances, biases
        ctx.save_for_backward(*tensors)
        ctx.settings = starts, len(starts) - 1, heads, dim, width, float(rate), draw_seed(rate)
        call("attention", *tensors, *ctx.settings, out := qkv.new_empty(frames, heads * dim))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, _, *shared = tensors = ctx.saved_tensors
        qkv_grad, num_rows = torch.empty_like(qkv), ctx.settings[1]
        by_row = [None if tensor is None else qkv.new_zeros(num_rows, *tensor.shape) for tensor in shared]
        call("attention_backward", *tensors, *ctx.settings, grad.contiguous(), qkv_grad, *by_row)
        return qkv_grad, None, *(None if part is None else part.sum(0) for part in by_row), None, None, None
