"""Running out of memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from harken.errors import HarkenError


class BatchTooLarge(HarkenError):
    """A smaller batch might fit."""


@contextmanager
def explaining_memory(ids: Sequence[str], device_seconds: float) -> Iterator[None]:
    """Turn running out of memory into a message that names the setting to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)):
            raise
        if not ids:
            raise HarkenError(
                "Out of memory for the optimizer's state, before any batch. Train fewer weights, as with "
                "LoRA, choose a smaller size, or shard the model with trainer.strategy=fsdp."
            ) from None
        if len(ids) > 1:
            raise BatchTooLarge(
                f"Out of memory on a batch of {len(ids)} clips. Lower batch.device_seconds, now "
                f"{device_seconds:.0f}; that does not change the experiment."
            ) from None
        raise HarkenError(
            f"Out of memory on the single clip '{ids[0]}', so a lower batch.device_seconds cannot help. "
            "Split the clip, set data.max_seconds below its duration, or choose a smaller size."
        ) from None
