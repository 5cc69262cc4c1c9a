"""The Conformer of Gulati and others (2020): attention and convolution between two half feed-forwards."""

from typing import ClassVar, Literal

from pydantic import PositiveInt, field_validator
from torch import Tensor, nn

from harken.encoders.base import ENCODERS
from harken.encoders.transformer import TransformerSpec
from harken.nn.attention import Chunks, SelfAttention
from harken.nn.sublayers import Convolution, FeedForward, Residual
from harken.sequences import Frames


@ENCODERS.register
class ConformerSpec(TransformerSpec):
    kind: str = "conformer"
    kernel_size: PositiveInt = 15
    convolution_norm: Literal["layer", "batch"] = "layer"
    """Published Conformers use `batch`, with which a clip's output in training depends on its batch mates."""
    has_final_norm: ClassVar[bool] = False  # Each block ends in one.

    @field_validator("kernel_size")
    @classmethod
    def _check_kernel(cls, kernel_size: int) -> int:
        if kernel_size % 2 == 0:
            raise ValueError(f"{kernel_size} must be odd, so that the kernel has a centre.")
        return kernel_size

    def build_block(self) -> nn.Module:
        return ConformerBlock(self)


class ConformerBlock(nn.Module):
    def __init__(self, spec: ConformerSpec) -> None:
        super().__init__()
        self.ffn1_norm = nn.LayerNorm(spec.dim)
        self.ffn1 = FeedForward(spec.dim, spec.expansion * spec.dim, spec.dropout)
        self.self_attn_norm = nn.LayerNorm(spec.dim)
        self.self_attn = SelfAttention(spec.dim, spec.num_heads, spec.positions, spec.attention_dropout)
        self.conv_norm = nn.LayerNorm(spec.dim)
        self.conv = Convolution(spec.dim, spec.kernel_size, spec.convolution_norm == "batch", spec.streaming)
        self.ffn2_norm = nn.LayerNorm(spec.dim)
        self.ffn2 = FeedForward(spec.dim, spec.expansion * spec.dim, spec.dropout)
        self.norm = nn.LayerNorm(spec.dim)
        self.residual = Residual(spec.dropout)

    def forward(self, frames: Frames, chunks: Chunks | None = None) -> Frames:
        x = frames.data
        x = self.residual(x, self.ffn1(self.ffn1_norm(x)), scale=0.5)
        x = self.residual(x, self.self_attn(frames.with_data(self.self_attn_norm(x)), chunks))
        x = self.residual(x, self.conv(frames.with_data(self.conv_norm(x))))
        x = self.residual(x, self.ffn2(self.ffn2_norm(x)), scale=0.5)
        return frames.with_data(self.norm(x).to(x.dtype))

    def state_shapes(self, left: int) -> list[tuple[int, ...]]:
        depthwise = self.conv.depthwise
        return [(left, 2 * depthwise.groups), (depthwise.kernel_size[1] - 1, depthwise.groups)]

    def step(self, x: Tensor, state: list[Tensor], visible: Tensor) -> tuple[Tensor, list[Tensor]]:
        x = x + 0.5 * self.ffn1(self.ffn1_norm(x))
        attended, keys_and_values = self.self_attn.step(self.self_attn_norm(x), state[0], visible)
        x = x + attended
        convolved, gated = self.conv.step(self.conv_norm(x), state[1])
        x = x + convolved
        x = x + 0.5 * self.ffn2(self.ffn2_norm(x))
        return self.norm(x), [keys_and_values, gated]
