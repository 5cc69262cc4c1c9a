"""A pre-norm Transformer encoder."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from harken.encoders.base import ENCODERS
from harken.encoders.native import NativeEncoderSpec
from harken.nn.attention import Chunks, Positions, SelfAttention
from harken.nn.sublayers import FeedForward, Residual
from harken.sequences import Frames


@ENCODERS.register
class TransformerSpec(NativeEncoderSpec):
    kind: str = "transformer"
    num_heads: PositiveInt = 4
    positions: Positions = "rotary"
    attention_dropout: float = Field(0.0, ge=0, lt=1)
    expansion: PositiveInt = 4
    """The feed-forward layers are this many times `dim` wide."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.dim % (2 * self.num_heads):
            raise ValueError(f"dim={self.dim} must be a multiple of twice num_heads={self.num_heads}.")
        return self

    def build_block(self) -> nn.Module:
        return TransformerBlock(self)


class TransformerBlock(nn.Module):
    def __init__(self, spec: TransformerSpec) -> None:
        super().__init__()
        self.self_attn_norm = nn.LayerNorm(spec.dim)
        self.self_attn = SelfAttention(spec.dim, spec.num_heads, spec.positions, spec.attention_dropout)
        self.ffn_norm = nn.LayerNorm(spec.dim)
        self.ffn = FeedForward(spec.dim, spec.expansion * spec.dim, spec.dropout)
        self.residual = Residual(spec.dropout)

    def forward(self, frames: Frames, chunks: Chunks | None = None) -> Frames:
        x = frames.data
        x = self.residual(x, self.self_attn(frames.with_data(self.self_attn_norm(x)), chunks))
        x = self.residual(x, self.ffn(self.ffn_norm(x)))
        return frames.with_data(x)

    def state_shapes(self, left: int) -> list[tuple[int, ...]]:
        return [(left, 2 * self.self_attn.input.in_features)]

    def step(self, x: Tensor, state: list[Tensor], visible: Tensor) -> tuple[Tensor, list[Tensor]]:
        attended, keys_and_values = self.self_attn.step(self.self_attn_norm(x), state[0], visible)
        x = x + attended
        return x + self.ffn(self.ffn_norm(x)), [keys_and_values]
