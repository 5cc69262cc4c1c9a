"""The first stage: the projector learns by CTC to put each token's embedding where it is spoken."""

import logging

import torch
from torch import Tensor, nn
from torch.nn import functional

from harken.batch import Batch
from harken.nn.ctc import ctc_loss, frames_needed
from harken.sequences import Padded

log = logging.getLogger(__name__)

_SHARPNESS = 20.0  # Turns cosines into logits.


class EmbeddingCtc(nn.Module):
    """The classes are the tokens of the training text and a blank, whose embedding is learned."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.blank = nn.Parameter(torch.randn(dim) * dim**-0.5)
        self._warned = False

    def forward(self, frames: Padded, batch: Batch, tokens: Tensor, embeddings: Tensor) -> tuple[Tensor, int]:
        """The summed loss and its count. `tokens` are sorted ids, and `embeddings` are theirs.

        A row with more tokens than CTC can place in its frames waits for the second stage.
        """
        rows = zip(batch.targets.rows(), frames.lengths.tolist(), strict=True)
        fitting = [row for row, (text, length) in enumerate(rows) if frames_needed(text.tolist()) <= length]
        if len(fitting) < len(frames) and not self._warned:
            self._warned, name = True, batch.ids[min(set(range(len(frames))) - set(fitting))]
            log.warning(
                f"Rows with more tokens than projected frames, such as '{name}', take no part in the first "
                "stage. If there are many, lower model.projector.factor."
            )
        if not fitting:
            return 0 * frames.data.sum(), 0
        frames, targets = frames.select(fitting), batch.targets.select(fitting)
        classes = functional.normalize(torch.cat([embeddings, self.blank[None]]), dim=-1)
        logits = _SHARPNESS * functional.normalize(frames.grid(), dim=-1) @ classes.T
        targets = targets.with_data(torch.searchsorted(tokens, targets.data))
        ids = [batch.ids[row] for row in fitting]
        loss = ctc_loss(frames.with_data(logits.float().log_softmax(-1)), targets, len(tokens), ids)
        return loss, int(targets.lengths.sum())
