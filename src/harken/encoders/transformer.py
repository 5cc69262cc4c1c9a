"""A pre-norm Transformer encoder."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator
from torch import nn

from harken.encoders.base import ENCODERS
from harken.encoders.native import NativeEncoderSpec
from harken.nn.attention import Positions, SelfAttention
from harken.nn.blocks import FeedForward, Norm, Residual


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

    def build_blocks(self) -> nn.Module:
        blocks = [nn.Sequential(self._attention(), self._feed_forward()) for _ in range(self.num_layers)]
        return nn.Sequential(*blocks, Norm(self.dim))

    def _attention(self) -> Residual:
        attention = SelfAttention(self.dim, self.num_heads, self.positions, self.attention_dropout)
        return Residual(attention, self.dim, self.dropout)

    def _feed_forward(self, scale: float = 1.0) -> Residual:
        feed_forward = FeedForward(self.dim, self.expansion * self.dim, self.dropout)
        return Residual(feed_forward, self.dim, self.dropout, scale)
