"""SpecAugment, with masks that depend on an utterance's own seed and length alone."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from harken.sequences import Padded
from harken.spec import Spec


class SpecAugment(Spec):
    frequency_masks: NonNegativeInt = 2
    frequency_share: float = Field(0.2, ge=0, le=1)
    """The widest frequency mask, as a share of the bands."""
    time_masks_per_second: NonNegativeFloat = 2.0
    time_mask_seconds: NonNegativeFloat = 0.08
    """The longest time mask."""
    time_share: float = Field(0.2, ge=0, le=1)
    """No time mask covers more than this share of a clip."""

    def apply(self, features: Padded, seeds: Sequence[int], frames_per_second: float) -> Padded:
        rows, width, dim = features.data.shape
        hidden_frames, hidden_bands = np.zeros((rows, width), bool), np.zeros((rows, dim), bool)
        for row, (seed, length) in enumerate(zip(seeds, features.lengths.tolist(), strict=True)):
            random = np.random.default_rng(seed)
            _hide_spans(hidden_bands[row], self.frequency_masks, self.frequency_share * dim, random)
            # Rounding at random keeps the stated rate for clips of any length.
            count = int(self.time_masks_per_second * length / frames_per_second + random.random())
            longest = min(self.time_mask_seconds * frames_per_second, self.time_share * length)
            _hide_spans(hidden_frames[row, :length], count, longest, random)
        frames, bands = (
            torch.from_numpy(hidden).to(features.data.device, non_blocking=True)
            for hidden in (hidden_frames, hidden_bands)
        )
        return features.with_data(features.data.masked_fill(frames[:, :, None] | bands[:, None, :], 0.0))


def _hide_spans(hidden: np.ndarray, count: int, longest: float, random: np.random.Generator) -> None:
    sizes = random.integers(int(longest) + 1, size=count)
    for start, size in zip(random.integers(len(hidden) - sizes + 1), sizes, strict=True):
        hidden[start : start + size] = True
