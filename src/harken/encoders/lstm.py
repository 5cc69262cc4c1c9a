"""A stack of LSTM layers with residual connections. They are bidirectional, unless they stream."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from harken.encoders.base import ENCODERS
from harken.encoders.native import NativeEncoderSpec
from harken.nn.attention import Chunks
from harken.nn.sublayers import Residual
from harken.sequences import Frames, Packed


@ENCODERS.register
class LstmSpec(NativeEncoderSpec):
    kind: str = "lstm"

    def build_block(self) -> nn.Module:
        return LstmBlock(self)


class LstmBlock(nn.Module):
    def __init__(self, spec: LstmSpec) -> None:
        super().__init__()
        self.lstm_norm = nn.LayerNorm(spec.dim)
        self.lstm: Any = (ForwardLstm if spec.streaming else BidirectionalLstm)(spec.dim)
        self.residual = Residual(spec.dropout)

    def forward(self, frames: Frames, chunks: Chunks | None = None) -> Frames:
        x = frames.data
        return frames.with_data(self.residual(x, self.lstm(frames.with_data(self.lstm_norm(x)))))

    def state_shapes(self, left: int) -> list[tuple[int, ...]]:
        return [(self.lstm.hidden_size,)] * 2

    def step(self, x: Tensor, state: list[Tensor], visible: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Cell by cell, because a CPU's whole LSTM rearranges its weights on every call."""
        outputs = []
        for frame in self.lstm_norm(x).unbind(1):
            state = list(torch.lstm_cell(frame, state, *self.lstm.all_weights[0]))
            outputs.append(state[0])
        return x + torch.stack(outputs, 1), state


class ForwardLstm(nn.LSTM):
    """One layer. Padding comes last, so no valid frame hears it."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, dim, batch_first=True)

    def forward(self, frames: Frames) -> Tensor:  # type: ignore[override]
        grid = frames.grid()
        with torch.autocast("cpu", enabled=False):
            inputs = grid.to(self.all_weights[0][0].dtype) if grid.is_cpu else grid
            return frames.from_grid(super().forward(inputs)[0]).data


class BidirectionalLstm(nn.LSTM):
    """One layer. The backward direction starts at each row's own last frame."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, dim // 2, batch_first=True, bidirectional=True)

    def forward(self, frames: Frames) -> Tensor:  # type: ignore[override]
        # On a CPU, torch's packed kernel takes about five times as long as its dense one.
        if isinstance(frames, Packed) and frames.data.is_cuda:
            return frames.from_grid(self.run_packed(frames.grid(), frames.lengths)).data
        if torch.is_autocast_enabled("cpu"):  # torch has no 16-bit LSTM for a CPU without AVX-512.
            with torch.autocast("cpu", enabled=False):
                return frames.from_grid(self.run_dense(frames.grid().float(), frames.mask)).data
        return frames.from_grid(self.run_dense(frames.grid(), frames.mask)).data

    def run_packed(self, grid: Tensor, lengths: Tensor) -> Tensor:
        # torch cannot pack an empty row, so it gets one step that is dropped afterwards.
        packed = pack_padded_sequence(grid, lengths.clamp(min=1), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(super().forward(packed)[0], batch_first=True)[0]

    def run_dense(self, grid: Tensor, mask: Tensor) -> Tensor:
        """Run both directions forwards, one over reversed rows, so that padding always comes last."""
        steps = torch.arange(grid.shape[1], device=grid.device)
        reverse = torch.where(mask, mask.sum(1, keepdim=True) - 1 - steps, steps)[..., None]
        ahead, back = self.all_weights
        backwards = self._one_way(grid.take_along_dim(reverse, 1), back).take_along_dim(reverse, 1)
        return torch.cat([self._one_way(grid, ahead), backwards], -1)

    def _one_way(self, grid: Tensor, weights: list[nn.Parameter]) -> Tensor:
        start = grid.new_zeros(1, grid.shape[0], self.hidden_size)
        return torch.lstm(
            grid,
            (start, start),
            list(weights),
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=self.training,
            bidirectional=False,
            batch_first=True,
        )[0]
