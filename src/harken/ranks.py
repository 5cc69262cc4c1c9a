"""The few things asked of a process group. Outside one, the process is rank 0 of 1."""

from typing import TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


def position() -> tuple[int, int]:
    """This rank, and the number of ranks."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def gather(items: list[T]) -> list[T]:
    """Every rank's items, in the order of the ranks. All of them must call this."""
    shards = [items] * position()[1]
    if len(shards) > 1:
        distributed.all_gather_object(shards, items)
    return [item for shard in shards for item in shard]


def total(values: Tensor) -> Tensor:
    """The sum over the ranks, in place. Lightning's `reduce` would first wait for the device."""
    if position()[1] > 1:
        distributed.all_reduce(values)
    return values


def highest(*numbers: int) -> list[int]:
    """Each number's maximum over the ranks."""
    if position()[1] == 1:
        return list(numbers)
    values = torch.tensor(
        numbers, dtype=torch.int64, device="cuda" if distributed.get_backend() == "nccl" else "cpu"
    )
    distributed.all_reduce(values, distributed.ReduceOp.MAX)
    return values.tolist()
