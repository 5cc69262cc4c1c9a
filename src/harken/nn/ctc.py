"""The CTC loss, with the checks that torch leaves out."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor
from torch.nn import functional

from harken.errors import HarkenError
from harken.sequences import Padded


def frames_needed(tokens: Sequence[int]) -> int:
    """A frame for each token, and one for the blank between equal neighbours."""
    return len(tokens) + sum(left == right for left, right in pairwise(tokens))


def ctc_loss(log_probs: Padded, targets: Padded, blank: int, ids: Sequence[str]) -> Tensor:
    """The summed negative log-likelihood. `targets` are on the host, and `ids` name the rows in errors.

    torch accepts the blank and ids out of range as targets, and gives an impossible target infinite loss.
    """
    num_classes = log_probs.data.shape[-1]
    for name, row, num_frames in zip(ids, targets.rows(), log_probs.lengths.tolist(), strict=True):
        tokens = row.tolist()
        if wrong := [token for token in tokens if token == blank or not 0 <= token < num_classes]:
            raise HarkenError(
                f"Utterance '{name}' has the token id {wrong[0]}. Ids must lie from 0 to {num_classes - 1} "
                f"and differ from the blank, {blank}. Use the tokenizer that the model was built for."
            )
        if frames_needed(tokens) > num_frames:
            raise HarkenError(
                f"Utterance '{name}' needs {frames_needed(tokens)} frames, but has {num_frames}. "
                "Leave it out, or subsample less."
            )
    scores = log_probs.data.float().transpose(0, 1)
    labels = targets.data.to(scores.device, non_blocking=True)
    return functional.ctc_loss(scores, labels, log_probs.lengths, targets.lengths, blank, reduction="sum")


def disagreement(log_probs: Padded) -> Tensor:
    """The summed KL divergence between the rows' two halves, which are views of the same clips."""
    own = log_probs.grid()  # Padding is equal in both, and so adds nothing.
    other = own.detach().roll(len(own) // 2, 0)
    return (other.exp() * (other - own)).sum()
