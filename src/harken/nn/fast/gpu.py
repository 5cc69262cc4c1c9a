"""The GPU's library kernels. What they do depends on the card, the driver and torch, so they start off."""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen

from harken.nn.fast.seam import FastPath
from harken.sequences import Frames, Packed, Padded, to_device

if TYPE_CHECKING:
    from harken.nn.attention import Chunks

VARIABLE_LENGTH = FastPath("variable-length attention", on=False)
DEVICE_CTC = FastPath("cuDNN's CTC loss", on=False)

# Wider than any row. With no window at all, torch may choose cuDNN's kernel, which plans for every shape.
_WINDOW = 2**30, 2**30
_MOST_CTC_TOKENS = 255


@VARIABLE_LENGTH.stand_in
def attend(
    queries: Frames,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    dropout: float,
    chunks: "Chunks | None",
) -> Tensor | None:
    """FlashAttention on the rows as they lie. It needs 16 bits, and has no bias, dropout or chunks."""
    if not isinstance(queries, Packed) or bias is not None or dropout or chunks or values.itemsize != 2:
        return None
    starts, width, head_dim = queries.starts.int(), queries.width, values.shape[-1]
    q, k, v = (part.to(values.dtype) for part in (queries.data, keys, values))
    if head_dim % 8:  # Its heads are a multiple of 8 wide, and zeros change no score.
        q, k, v = (functional.pad(part, (0, -head_dim % 8)) for part in (q, k, v))
    mixed = varlen.varlen_attn(
        q, k, v, starts, starts, width, width, scale=head_dim**-0.5, window_size=_WINDOW
    )
    return cast(Tensor, mixed)[..., :head_dim]


@DEVICE_CTC.stand_in
def negative_log_likelihood(log_probs: Padded, targets: Padded, blank: int) -> Tensor | None:
    """torch's public loss waits for the device six times in a step, to send and to check the lengths."""
    if not all(0 < length <= _MOST_CTC_TOKENS for length in targets.lengths.tolist()):
        return None
    # cuDNN wants the blank first. The grid discards whatever gradient it leaves in the padding.
    scores = log_probs.grid().float().roll(-blank, -1).transpose(0, 1).contiguous()
    labels = (targets.pack().data - blank) % scores.shape[-1]
    tokens, frames, counts = (
        to_device(each.int(), scores.device) for each in (labels, log_probs.lengths, targets.lengths)
    )
    losses, _ = torch._cudnn_ctc_loss(scores, tokens, frames, counts, 0, True, False)
    return losses.sum()
