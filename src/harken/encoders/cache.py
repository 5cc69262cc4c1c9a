"""Keeps the output of an encoder's frozen part, for clips that will return unchanged."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from harken.sequences import Padded


class FrameCache:
    """Frames stay on the host. Once `max_bytes` are held, further clips are encoded each time."""

    def __init__(self, max_bytes: float = 0) -> None:
        self.free_bytes = max_bytes
        self._frames: dict[Hashable, Tensor] = {}

    @torch.no_grad()
    def encode(self, encoder: Callable[[Padded], Padded], inputs: Padded, keys: Sequence[Hashable]) -> Padded:
        if not self.free_bytes and not self._frames:
            return encoder(inputs)
        device, clips = inputs.data.device, inputs.rows()
        found = {row: self._frames[key] for row, key in enumerate(keys) if key in self._frames}
        missing = [row for row in range(len(keys)) if row not in found]
        # One clip at a time, a CPU's rounding does not depend on what is cached, so resuming is exact.
        for rows in [[row] for row in missing] if device.type == "cpu" or not missing else [missing]:
            encoded = encoder(Padded.from_rows([clips[row] for row in rows]))
            for row, frames in zip(rows, encoded.rows(), strict=True):
                found[row] = frames
                if frames.nbytes <= self.free_bytes:
                    self._frames[keys[row]] = frames.to("cpu", copy=True)
                    self.free_bytes -= frames.nbytes
        return Padded.from_rows([found[row].to(device, non_blocking=True) for row in range(len(keys))])
