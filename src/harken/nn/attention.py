"""Self-attention with rotary or relative positions, over whole rows or in chunks."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from harken.nn import fast
from harken.sequences import Frames

Positions = Literal["rotary", "relative"]


class Chunks(NamedTuple):
    """A frame attends to its own chunk, and to the `left` frames before that."""

    sizes: Tensor
    """(rows,) in frames, on the data's device."""
    left: int

    def visible(self, width: int) -> Tensor:
        """(rows, queries, keys)"""
        steps, sizes = torch.arange(width, device=self.sizes.device), self.sizes[:, None, None]
        starts = steps[:, None] // sizes * sizes
        return (starts - self.left <= steps) & (steps < starts + sizes)


class SelfAttention(nn.Module):
    def __init__(self, dim: int, num_heads: int, positions: Positions, dropout: float) -> None:
        super().__init__()
        self.num_heads, self.head_dim, self.dropout = num_heads, dim // num_heads, dropout
        self.input = fast.Linear(dim, 3 * dim)
        self.output = fast.Linear(dim, dim)
        self.relative = RelativePositions(dim, num_heads) if positions == "relative" else None

    def forward(self, frames: Frames, chunks: Chunks | None = None) -> Tensor:
        qkv = frames.with_data(self.input(frames.data).unflatten(-1, (3, self.num_heads, self.head_dim)))
        dropout = self.dropout if self.training else 0.0
        if self.relative:
            distances, biases = self.relative(frames.width)
            return self.output(relative_attention(qkv, distances, biases, dropout, chunks))
        turns = sinusoids(torch.arange(frames.width, device=frames.data.device), self.head_dim)
        return self.output(rotary_attention(qkv, turns, dropout, chunks))

    def step(self, chunk: Tensor, past: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """One (rows, time, dim) chunk, and the next `past`, which is (rows, left, 2 * dim): keys and values.

        `visible` is (rows, left + time). Positions count from the start of `past`, so they never grow.
        """
        (_, left, _), (_, time, dim) = past.shape, chunk.shape
        queries, new = self.input(chunk).split([dim, 2 * dim], -1)
        past, heads = torch.cat([past, new], 1), (self.num_heads, self.head_dim)
        queries, keys, values = (part.unflatten(-1, heads) for part in (queries, *past.split(dim, -1)))
        steps, mask = torch.arange(left + time, device=chunk.device), visible[:, None, None]
        if self.relative:
            distances, (content_bias, position_bias) = self.relative(left + time)
            scaled = (queries + position_bias).transpose(1, 2) * self.head_dim**-0.5
            scores = scaled @ distances.permute(1, 2, 0)  # (rows, heads, time, 2 * (left + time))
            columns = left + time - 1 - steps[left:, None] + steps
            mask = scores[:, :, steps[:time, None], columns].masked_fill(~mask, float("-inf"))
            queries = queries + content_bias
        else:
            turns = sinusoids(steps, self.head_dim)
            (queries,), (keys,) = rotate(turns[left:], queries), rotate(turns, keys)
        q, k, v = (part.transpose(1, 2) for part in (queries, keys, values))
        mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        return self.output(mixed.transpose(1, 2).flatten(2)), past[:, time:]


class RelativePositions(nn.Module):
    """What Transformer-XL learns about distance."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.projection = fast.Linear(dim, dim, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(num_heads, dim // num_heads))
        self.position_bias = nn.Parameter(torch.zeros(num_heads, dim // num_heads))

    def forward(self, width: int) -> tuple[Tensor, Tensor]:
        """The keys of the distances from `width - 1` down, (2 * width, heads, head dim), and both biases."""
        bias = self.position_bias
        distances = torch.arange(width - 1, -width - 1, -1, device=bias.device)
        keys = self.projection(sinusoids(distances, bias.numel()).to(bias.dtype)).unflatten(-1, bias.shape)
        return keys, torch.stack([self.content_bias, self.position_bias])


@fast.replaceable
def rotary_attention(qkv: Frames, turns: Tensor, dropout: float, chunks: Chunks | None) -> Tensor:
    """Steps of (3, heads, head dim) to steps of (dim,). `turns` are the `sinusoids` of each position."""
    queries, keys, values = qkv.data.unbind(-3)
    queries, keys = rotate(turns[qkv.positions], queries, keys)
    return attend(qkv.with_data(queries), keys, values, None, dropout, chunks).flatten(-2)


@fast.replaceable
def relative_attention(
    qkv: Frames, distances: Tensor, biases: Tensor, dropout: float, chunks: Chunks | None
) -> Tensor:
    queries, keys, values = qkv.data.unbind(-3)
    content_bias, position_bias = biases.to(queries.dtype)
    bias = distance_scores(qkv.with_data(queries + position_bias).grid(), distances)
    return attend(qkv.with_data(queries + content_bias), keys, values, bias, dropout, chunks).flatten(-2)


@fast.replaceable
def attend(
    queries: Frames, keys: Tensor, values: Tensor, bias: Tensor | None, dropout: float, chunks: Chunks | None
) -> Tensor:
    """Attention within each row. Steps are (heads, head dim); `bias` is (rows, heads, time, time)."""
    # An empty row may see its first step, because a softmax over nothing is NaN in some kernels.
    first = torch.arange(queries.width, device=keys.device) == 0
    visible = (queries.mask | first)[:, None, None, :]
    if chunks is not None:  # For the same reason, padding sees across chunks.
        visible = visible & (chunks.visible(queries.width) | ~queries.mask[..., None])[:, None]
    mask = visible if bias is None else bias.masked_fill(~visible, float("-inf"))
    q, k, v = (queries.with_data(part).grid().transpose(1, 2) for part in (queries.data, keys, values))
    mixed = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
    return queries.from_grid(mixed.transpose(1, 2)).data


def rotate(turns: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Turn the two halves of each head, as pairs."""
    sin, cos = turns[:, None].to(tensors[0].dtype).chunk(2, -1)
    halves = (tensor.chunk(2, -1) for tensor in tensors)
    return [torch.cat([x * cos - y * sin, y * cos + x * sin], -1) for x, y in halves]


def distance_scores(queries: Tensor, distances: Tensor) -> Tensor:
    """(rows, time, heads, head dim) to (rows, heads, time, time)."""
    _, width, _, head_dim = queries.shape
    scaled = queries.transpose(1, 2) * head_dim**-0.5
    scores = scaled @ distances.permute(1, 2, 0)  # (rows, heads, time, 2 * time)
    # Query i wants the columns from width - 1 - i on. Lines one element shorter slide by just that much.
    slid = scores.flatten(-2)[..., width - 1 : -1].unflatten(-1, (width, 2 * width - 1))
    return slid[..., :width]


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    """(positions, dim): sines, then cosines. In fp32, because 16 bits cannot tell late positions apart."""
    frequencies = 10000.0 ** -(torch.arange(0, dim, 2, device=positions.device) / dim)
    angles = positions[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)
