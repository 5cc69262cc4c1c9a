"""The cross-entropy of a decoder's labels, with the checks and the memory bound that torch leaves out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from harken.errors import HarkenError
from harken.sequences import Padded

_LOGITS_AT_A_TIME = 2**25  # 128 MB in fp32.


def require_ids_below(limit: int, targets: Padded, ids: Sequence[str]) -> None:
    """On a GPU, an id outside its table would end the process and name no utterance."""
    for name, row in zip(ids, targets.rows(), strict=True):
        if wrong := [token for token in row.tolist() if not 0 <= token < limit]:
            raise HarkenError(
                f"Utterance '{name}' has the token id {wrong[0]}. Ids must lie from 0 to {limit - 1}. "
                "Use the tokenizer that the model was built for."
            )


def with_end(texts: Sequence[Tensor], end: int) -> Tensor:
    """The labels of all rows, end to end. Lengths delimit them, so `end` may double as padding."""
    return torch.cat([functional.pad(text, (0, 1), value=end) for text in texts])


def cross_entropy(
    logits: Callable[[Tensor], Tensor],
    num_classes: int,
    states: Tensor,
    labels: Tensor,
    smoothing: float = 0.0,
) -> Tensor:
    """Summed over (labels, dim) states. Only one chunk's logits exist at a time, backwards too."""

    def of_chunk(states: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(
            logits(states).float(), labels, reduction="sum", label_smoothing=smoothing
        )

    size = max(1, _LOGITS_AT_A_TIME // num_classes)
    labels = labels.to(states.device, non_blocking=True)
    if len(labels) <= size:
        return of_chunk(states, labels)
    chunks = zip(states.split(size), labels.split(size), strict=True)
    return torch.stack([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]).sum()
