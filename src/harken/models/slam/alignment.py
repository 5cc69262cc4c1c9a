"""The first stage: the projector learns by CTC to put each token's embedding where it is spoken."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from harken.batch import Batch
from harken.models.base import Loss
from harken.nn.ctc import ctc_loss, frames_needed
from harken.sequences import Padded

log = logging.getLogger(__name__)

_SHARPNESS = 20.0  # Turns cosines into logits.


class EmbeddingCtc:
    """The classes are the tokens of the training text, and a line break for the blank.

    CTC alone only needs a frame to be nearest to its class. A second term draws it onto the embedding itself,
    so that the LLM starts from something that it can read: the text, spread over many lines.
    """

    def __init__(self, tokens: Sequence[int], blank: int) -> None:
        """`tokens` are sorted."""
        self._tokens = torch.tensor(tokens, dtype=torch.int64)
        self._classes = functional.pad(self._tokens, (0, 1), value=blank)
        self._warned = False

    def loss(self, frames: Padded, batch: Batch, embed: Callable[[Tensor], Tensor]) -> Loss:
        if not (rows := self._fitting_rows(frames, batch)):
            return Loss(0 * frames.data.sum(), 0, {})
        frames, targets = frames.select(rows), batch.targets.select(rows)
        classes = functional.normalize(embed(self._classes), dim=-1)
        cosines = (functional.normalize(frames.grid(), dim=-1) @ classes.T).float()
        log_probs = frames.with_data((_SHARPNESS * cosines).log_softmax(-1))
        targets = targets.with_data(torch.searchsorted(self._tokens, targets.data))
        ctc = ctc_loss(log_probs, targets, len(self._tokens), [batch.ids[row] for row in rows])
        distances = 1 - (log_probs.data.detach().exp() * cosines).sum(-1)
        distance = frames.with_data(distances).grid().sum()
        return Loss(
            ctc + distance, int(targets.lengths.sum()), {"ctc": ctc.detach(), "distance": distance.detach()}
        )

    def _fitting_rows(self, frames: Padded, batch: Batch) -> list[int]:
        """A row with more tokens than CTC can place in its frames waits for the main stage."""
        fitting = []
        for row, (text, length) in enumerate(zip(batch.targets.rows(), frames.lengths.tolist(), strict=True)):
            if frames_needed(text.tolist()) <= length:
                fitting.append(row)
            elif not self._warned:
                self._warned = True
                log.warning(
                    f"Rows with more tokens than projected frames, such as '{batch.ids[row]}', take no "
                    "part in the first stage. If there are many, lower model.projector.factor."
                )
        return fitting
