"""CTC against an LLM's embeddings, which trains a projector without running the LLM."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from harken.batch import Batch
from harken.models.base import Loss
from harken.nn.losses import ctc_loss, frames_needed
from harken.sequences import Padded

log = logging.getLogger(__name__)

_SHARPNESS = 20.0  # Turns cosines into logits.


class EmbeddingCtc(nn.Module):
    """Teaches the projector to put each token's embedding where it is spoken.

    The classes are the tokens of the training text, and a blank whose embedding is learned.
    """

    def __init__(self, dim: int, num_tokens: int) -> None:
        super().__init__()
        self.blank = nn.Parameter(torch.randn(dim) * dim**-0.5)
        self.tokens = torch.arange(num_tokens)
        """Sorted, and on the host."""
        self._warned = False

    def forward(self, frames: Padded, batch: Batch, embed: Callable[[Tensor], Tensor]) -> Loss:
        if not (rows := self._fitting_rows(frames, batch)):
            return Loss(0 * (frames.data.sum() + self.blank.sum()), 0, {})
        frames, targets = frames.select(rows), batch.targets.select(rows)
        classes = functional.normalize(torch.cat([embed(self.tokens), self.blank[None]]), dim=-1)
        cosines = (functional.normalize(frames.grid(), dim=-1) @ classes.T).float()
        log_probs = frames.with_data((_SHARPNESS * cosines).log_softmax(-1))
        targets = targets.with_data(torch.searchsorted(self.tokens, targets.data))
        total = ctc_loss(log_probs, targets, len(self.tokens), [batch.ids[row] for row in rows])
        return Loss(total, int(targets.lengths.sum()), {"ctc": total.detach()})

    def _fitting_rows(self, frames: Padded, batch: Batch) -> list[int]:
        """A row with more tokens than CTC can place in its frames waits for the main stage.

        One that the model labelled itself may have a token that is no class.
        """
        fitting = []
        for row, (text, length) in enumerate(zip(batch.targets.rows(), frames.lengths.tolist(), strict=True)):
            if not torch.isin(text, self.tokens).all():
                continue
            if frames_needed(text.tolist()) <= length:
                fitting.append(row)
            elif not self._warned:
                self._warned = True
                log.warning(
                    f"Rows with more tokens than projected frames, such as '{batch.ids[row]}', add "
                    "nothing to the CTC loss. If there are many, lower model.projector.factor."
                )
        return fitting
