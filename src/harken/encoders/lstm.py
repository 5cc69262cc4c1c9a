"""A stack of bidirectional LSTM layers with residual connections."""

from torch import nn

from harken.encoders.base import ENCODERS
from harken.encoders.native import NativeEncoderSpec
from harken.nn.blocks import BidirectionalLstm, Norm, Residual


@ENCODERS.register
class LstmSpec(NativeEncoderSpec):
    kind: str = "lstm"

    def build_blocks(self) -> nn.Module:
        layers = [
            Residual(BidirectionalLstm(self.dim), self.dim, self.dropout) for _ in range(self.num_layers)
        ]
        return nn.Sequential(*layers, Norm(self.dim))
