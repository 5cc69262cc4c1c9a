"""What a model is given to learn from."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, Self

import torch

from harken.sequences import Padded
from harken.text.timeline import Timeline

Languages = Sequence[str | None]
"""What each utterance's row says about its language."""
Prompts = Sequence[str | None]
"""The context that each utterance's row gives, such as names or the sentence before."""


class Augmentation(Protocol):
    """Changes to a batch's samples that are left to the device."""

    def __call__(self, clips: Padded) -> Padded: ...

    def pin_memory(self) -> Self: ...


class Batch:
    """Utterances with their labels.

    This is no dataclass, because Lightning refuses frozen ones and casts the samples in others to 16 bits.
    """

    def __init__(
        self,
        ids: Sequence[str],
        inputs: Padded,
        targets: Padded,
        seeds: Sequence[int] | None = None,
        *,
        languages: Languages | None = None,
        prompts: Prompts | None = None,
        timelines: Sequence[Timeline | None] | None = None,
        keys: Sequence[Hashable] | None = None,
        augmentation: Augmentation | None = None,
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
        self.languages = languages or [None] * len(ids)
        self.prompts = prompts or [None] * len(ids)
        self.timelines = timelines or [None] * len(ids)
        self.keys = keys
        """Equal keys mean equal inputs. There are none when a clip never returns unchanged."""
        self._augmentation = augmentation

    def without_seeds(self) -> "Batch":
        return self._with(seeds=None)

    def relabelled(self, rows: Sequence[int], targets: Padded) -> "Batch":
        """Those rows alone, with other targets. The batch is on its device already."""
        by_row = {name: vars(self)[name] for name in ("ids", "seeds", "languages", "prompts", "keys")}
        chosen = {name: values and [values[row] for row in rows] for name, values in by_row.items()}
        inputs = Padded.from_rows([self.inputs.data[row, : self.inputs.lengths[row]] for row in rows])
        return self._with(inputs=inputs, targets=targets, timelines=[None] * len(rows), **chosen)

    def to(self, device: torch.device | str) -> "Batch":
        """Any augmentation that was left to the device happens here, so a model never sees it undone."""
        inputs = self.inputs.to(device)
        return self._with(
            inputs=self._augmentation(inputs) if self._augmentation else inputs, _augmentation=None
        )

    def pin_memory(self) -> "Batch":
        augmentation = self._augmentation and self._augmentation.pin_memory()
        return self._with(inputs=self.inputs.pin_memory(), _augmentation=augmentation)

    def _with(self, **changes: Any) -> "Batch":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed
