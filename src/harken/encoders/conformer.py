"""The Conformer of Gulati and others (2020): attention and convolution between two half feed-forwards."""

from typing import Literal

from pydantic import PositiveInt, field_validator
from torch import nn

from harken.encoders.base import ENCODERS
from harken.encoders.transformer import TransformerSpec
from harken.nn.blocks import Convolution, Norm, Residual


@ENCODERS.register
class ConformerSpec(TransformerSpec):
    kind: str = "conformer"
    kernel_size: PositiveInt = 15
    convolution_norm: Literal["layer", "batch"] = "layer"
    """Published Conformers use `batch`, with which a clip's output in training depends on its batch mates."""

    @field_validator("kernel_size")
    @classmethod
    def _check_kernel(cls, kernel_size: int) -> int:
        if kernel_size % 2 == 0:
            raise ValueError(f"{kernel_size} must be odd, so that the kernel has a centre.")
        return kernel_size

    def build_blocks(self) -> nn.Module:
        return nn.Sequential(*(self._block() for _ in range(self.num_layers)))

    def _block(self) -> nn.Module:
        return nn.Sequential(
            self._feed_forward(scale=0.5),
            self._attention(),
            Residual(
                Convolution(self.dim, self.kernel_size, self.convolution_norm == "batch"),
                self.dim,
                self.dropout,
            ),
            self._feed_forward(scale=0.5),
            Norm(self.dim),
        )
