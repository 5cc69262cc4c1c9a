"""Self-attention with rotary or relative positions."""

from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import varlen

from harken.nn import fast_paths
from harken.nn.kernels import library
from harken.nn.kernels.attention import PackedAttention
from harken.nn.kernels.product import Linear
from harken.sequences import Frames, Packed

Positions = Literal["rotary", "relative"]


def attend(
    queries: Frames, keys: Frames, values: Frames, bias: Tensor | None = None, dropout: float = 0.0
) -> Frames:
    """Attention within each row. Steps are (heads, head dim); `bias` is (rows, heads, time, time)."""
    plain = bias is None and not dropout
    if isinstance(queries, Packed) and plain and fast_paths.VARIABLE_LENGTH.on and values.data.itemsize == 2:
        return queries.with_data(_variable_length(queries, keys.data, values.data))
    if (
        isinstance(queries, Packed)
        and bias is None
        and queries.data.is_cpu
        and not torch.compiler.is_compiling()
    ):
        # A CPU gains nothing from batching, so each row runs at its own length, with no mask.
        rows = zip(queries.rows(), keys.rows(), values.rows(), strict=True)
        return queries.with_data(
            torch.cat([_fused(q[None], k[None], v[None], None, dropout)[0] for q, k, v in rows])
        )
    # An empty row may see its first step, because a softmax over nothing is NaN in some kernels.
    first = torch.arange(keys.mask.shape[1], device=keys.data.device) == 0
    visible = (keys.mask | first)[:, None, None, :]
    mask = visible if bias is None else bias.masked_fill(~visible, float("-inf"))
    return queries.from_grid(_fused(queries.grid(), keys.grid(), values.grid(), mask, dropout))


def _variable_length(queries: Packed, keys: Tensor, values: Tensor) -> Tensor:
    """FlashAttention on the rows as they lie. It needs a GPU and 16 bits, and has no bias and no dropout."""
    starts, width, head_dim = queries.starts.int(), queries.width, values.shape[-1]
    q, k, v = (part.to(values.dtype) for part in (queries.data, keys, values))
    if head_dim % 8:  # Its heads are a multiple of 8 wide, and zeros change no score.
        q, k, v = (functional.pad(part, (0, -head_dim % 8)) for part in (q, k, v))
    mixed = varlen.varlen_attn(q, k, v, starts, starts, width, width, scale=head_dim**-0.5)
    return cast(Tensor, mixed)[..., :head_dim]


def _fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """Takes and returns (rows, time, heads, head dim)."""
    return functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), mask, dropout
    ).transpose(1, 2)


class SelfAttention(nn.Module):
    def __init__(self, dim: int, num_heads: int, positions: Positions, dropout: float) -> None:
        super().__init__()
        self.num_heads, self.dropout = num_heads, dropout
        self.input = Linear(dim, 3 * dim)
        self.output = Linear(dim, dim)
        self.relative = RelativePositions(dim, num_heads) if positions == "relative" else None

    def forward(self, frames: Frames) -> Tensor:
        qkv = self.input(frames.data).unflatten(-1, (3, self.num_heads, -1))
        dropout = self.dropout if self.training else 0.0
        if isinstance(frames, Packed) and library.takes(qkv):
            return self.output(self._run_kernel(qkv, frames, dropout))
        queries, keys, values = qkv.unbind(-3)
        if self.relative is None:
            bias = None
            queries, keys = rotate(frames.positions, queries, keys)
        else:
            bias = self.relative(frames.with_data(queries).grid())
            queries = queries + self.relative.content_bias.to(queries.dtype)
        like = frames.with_data
        mixed = attend(like(queries), like(keys), like(values), bias, dropout)
        return self.output(mixed.data.flatten(-2))

    def _run_kernel(self, qkv: Tensor, frames: Packed, dropout: float) -> Tensor:
        turns = distances = biases = None
        if self.relative is None:
            angles = _angles(torch.arange(frames.width), qkv.shape[-1])
            turns = torch.cat([angles.cos(), angles.sin()], -1)
        else:
            distances = self.relative.keys(frames.width)
            biases = torch.stack([self.relative.content_bias, self.relative.position_bias])
        return PackedAttention.apply(qkv, turns, distances, biases, frames.starts, frames.width, dropout)


def rotate(positions: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Rotary positions: turn the two halves of each head, as pairs, by angles that grow with position."""
    head_dim, dtype = tensors[0].shape[-1], tensors[0].dtype
    angles = _angles(positions, head_dim)[:, None]
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    return [torch.addcmul(tensor * cos, tensor.roll(head_dim // 2, -1), sin) for tensor in tensors]


class RelativePositions(nn.Module):
    """The position term of Transformer-XL, as a bias on the attention scores."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.projection = nn.Linear(dim, dim, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(num_heads, dim // num_heads))
        self.position_bias = nn.Parameter(torch.zeros(num_heads, dim // num_heads))

    def forward(self, queries: Tensor) -> Tensor:
        """(rows, time, heads, head dim) to (rows, heads, time, time)."""
        _, width, _, head_dim = queries.shape
        scaled = (queries + self.position_bias) * head_dim**-0.5
        scores = scaled.transpose(1, 2) @ self.keys(width).permute(1, 2, 0)  # (rows, heads, time, 2 * time)
        # Query i wants the columns from width - 1 - i on. Lines one element shorter slide by just that much.
        slid = scores.flatten(-2)[..., width - 1 : -1].unflatten(-1, (width, 2 * width - 1))
        return slid[..., :width]

    def keys(self, width: int) -> Tensor:
        """(2 * width, heads, head dim), for the distances from `width - 1` down."""
        bias = self.position_bias
        distances = torch.arange(width - 1, -width - 1, -1, device=bias.device)
        return self.projection(sinusoids(distances, bias.numel()).to(bias.dtype)).unflatten(-1, bias.shape)


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    angles = _angles(positions, dim)
    return torch.cat([angles.sin(), angles.cos()], -1)


def _angles(positions: Tensor, dim: int) -> Tensor:
    """(positions, dim / 2), in fp32: 16 bits cannot tell late positions apart."""
    frequencies = 10000.0 ** -(torch.arange(0, dim, 2, device=positions.device) / dim)
    return positions[:, None] * frequencies
