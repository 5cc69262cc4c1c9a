"""Stops a decoder that would never end, by what the training speech could fit into a clip."""

import torch
from torch import Tensor, nn

_MARGIN, _SLACK = 1.5, 8
_LEAST_RATE = 4.0  # A model that learned from slow speech must not cut off ordinary speech.


class OutputCap(nn.Module):
    tokens_per_second: Tensor

    def __init__(self, tokens_per_second: float = 10.0) -> None:
        super().__init__()
        self.register_buffer("tokens_per_second", torch.tensor(tokens_per_second))

    def fit(self, top_token_rate: float) -> None:
        self.tokens_per_second.fill_(max(top_token_rate, _LEAST_RATE))

    def forward(self, seconds: Tensor) -> Tensor:
        """The most tokens for clips of these durations, on the host."""
        return (_MARGIN * float(self.tokens_per_second) * seconds).ceil().long() + _SLACK
