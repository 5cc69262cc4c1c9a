"""Keeps cuDNN from planning anew for each batch.

It plans for every new shape, which can take over a second, and batches of speech rarely repeat a shape.
"""

from contextlib import AbstractContextManager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

FRAMES_AT_A_TIME = {"cuda": 2048}


def common_length(num_frames: int, device: torch.device) -> int:
    """The length to pad a convolution's input to, so that a whole run has only a few."""
    step = FRAMES_AT_A_TIME.get(device.type, 1)
    return (num_frames + step - 1) // step * step


def unplanned_attention() -> AbstractContextManager[object]:
    """Within the block, attention takes any of torch's kernels but cuDNN's."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
