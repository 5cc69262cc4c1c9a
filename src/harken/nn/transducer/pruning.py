"""The pruned loss (Kuang and others, 2022): the joiner runs only near a cheaper one's alignment."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from harken.nn.transducer.lattice import Lattice
from harken.sequences import Packed, to_device

_TEXT_ONLY_SHARE = 0.25  # Of each score. It keeps the predictor a language model in its own right.
_ROUNDING = 0.75  # Sharp alignments centre on whole and half positions, where noise must not decide.


class SimpleJoiner(nn.Module):
    """Adds a frame's logits to a prediction's, so that one matrix product normalises all their pairs.

    It is an RNN-T even beside a TDT joiner, whose paths include an RNN-T's. If the joiner is `monotonic`,
    so that each token takes one frame, it is so too.
    """

    def __init__(self, frame_dim: int, prediction_dim: int, vocab_size: int, monotonic: bool = False) -> None:
        super().__init__()
        self.monotonic = monotonic
        self.frame_output = nn.Linear(frame_dim, vocab_size + 1)
        self.prediction_output = nn.Linear(prediction_dim, vocab_size + 1)

    def forward(
        self, frames: Packed, predictions: Packed, labels: Packed, width: int
    ) -> tuple[Tensor, Lattice]:
        """Each row's loss, and the lattice that keeps `width` nodes of each frame around its paths."""
        heard = frames.with_data(self.frame_output(frames.data).float().log_softmax(-1)).grid()
        expected = labels.with_data(self.prediction_output(predictions.data).float().log_softmax(-1)).grid()
        whole = Lattice(frames, labels)
        cells = (whole.rows * frames.width + whole.times) * labels.width + whole.positions
        scores = _scores(heard, expected, labels.grid()).index_select(0, cells)
        if self.monotonic:
            losses, occupancy = whole.losses(functional.pad(scores, (0, 1)), (1,))
        else:
            losses, occupancy = whole.losses(scores)
        written = occupancy.new_zeros(len(frames.data)).index_add_(0, whole.frames, occupancy[:, 1, -1])
        widths = band_widths(frames.lengths, whole.num_tokens, width)
        lowest = _band(frames.with_data(written), labels.lengths, widths, self.monotonic)
        return losses, Lattice(frames, labels, widths, lowest)


def band_widths(num_frames: Tensor, num_tokens: Tensor, width: int) -> Tensor:
    """Wider for a row whose text is so dense that a path would hardly fit."""
    needed = (2 * num_tokens / num_frames.clamp(min=1)).ceil().long() + 1
    return needed.clamp(min=width).minimum(num_tokens + 1)


def _scores(heard: Tensor, expected: Tensor, labels: Tensor) -> Tensor:
    """(rows * frames * positions, 2) for the blank and the label, from log-probabilities of the classes."""
    # In float64, which autocast leaves alone, and where two sure opinions that differ do not underflow.
    totals = (heard.double().exp() @ expected.double().exp().mT).log().float()
    of_labels = heard.gather(2, labels[:, None].expand_as(totals))
    by_frame = torch.stack([heard[..., -1:] - totals, of_labels - totals], -1)
    by_text = torch.cat([expected[..., -1:], expected.gather(2, labels[..., None])], -1)
    return ((1 - _TEXT_ONLY_SHARE) * by_frame + by_text[:, None]).flatten(0, 2)


def _band(written: Packed, num_positions: Tensor, widths: Tensor, monotonic: bool = False) -> Tensor:
    """Each frame's lowest position, given the number of tokens that are expected to be `written` at it."""
    counts = written.grid()
    last, climb, last_frame = (
        to_device(each, counts.device)[:, None]
        for each in (num_positions - widths, widths - 1, written.lengths - 1)
    )
    times = torch.arange(counts.shape[1], device=counts.device)
    lowest = (counts.cumsum(1) - counts / 2 - climb / 2 + _ROUNDING).floor().long()
    if monotonic:
        climb = climb.clamp(max=1)
    # A path must fit: the band starts at the first position, ends at the last, and never falls.
    lowest = lowest.maximum(last - (last_frame - times) * climb).clamp(min=0)
    lowest = lowest.minimum(times * climb).minimum(last).cummax(1).values
    # Nor may it climb so fast that neighbouring frames share no position.
    lowest = (lowest - times * climb).flip(1).cummax(1).values.flip(1) + times * climb
    return written.from_grid(lowest).data
