"""What a model is given to learn from."""

from collections.abc import Sequence

import torch

from harken.sequences import Padded


class Batch:
    """Utterances with their labels.

    This is no dataclass, because Lightning refuses frozen ones and casts the samples in others to 16 bits.
    """

    def __init__(
        self, ids: Sequence[str], inputs: Padded, targets: Padded, seeds: Sequence[int] | None = None
    ) -> None:
        if not len(ids) == len(inputs) == len(targets):
            raise ValueError(f"{len(ids)} ids, {len(inputs)} inputs and {len(targets)} targets do not match.")
        self.ids = ids
        self.inputs = inputs
        """Samples, or precomputed features."""
        self.targets = targets
        """Token ids. They stay on the host, where they can be checked without waiting for the device."""
        self.seeds = seeds
        """One for each utterance's augmentation. Without them there is none."""

    def without_seeds(self) -> "Batch":
        return Batch(self.ids, self.inputs, self.targets)

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(self.ids, self.inputs.to(device), self.targets, self.seeds)

    def pin_memory(self) -> "Batch":
        return Batch(self.ids, self.inputs.pin_memory(), self.targets, self.seeds)
