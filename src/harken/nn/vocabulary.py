"""Carries the rows of an output layer over to another vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harken.nn.weights import overwrite


@dataclass(frozen=True)
class Head:
    """A pretrained CTC output layer: a row for each piece, then one for the blank."""

    pieces: list[str]
    weight: Tensor
    bias: Tensor


def shared_rows(new: Sequence[str], old: Sequence[str]) -> dict[int, int]:
    """The old id of each new piece that has one. Failing an exact match, another case counts."""
    if list(new) == list(old):  # A pretrained vocabulary may have two rows for one piece.
        return {index: index for index in range(len(new))}
    exact = {piece: index for index, piece in enumerate(old)}
    folded = {piece.lower(): index for index, piece in enumerate(old)}
    found = {index: exact.get(piece, folded.get(piece.lower())) for index, piece in enumerate(new)}
    return {index: row for index, row in found.items() if row is not None}


@torch.no_grad()
def copy_rows(target: Tensor, new: Sequence[str], source: Tensor, old: Sequence[str]) -> None:
    """Copy the rows of shared pieces, and those after the pieces, which are the model's private symbols.

    `target` counts as loaded, and not as new, only if every row was found.
    """
    rows = shared_rows(new, old)
    target[list(rows)] = source[list(rows.values())]
    target[len(new) :] = source[len(old) :]
    if len(rows) == len(new):
        overwrite(target, target)
