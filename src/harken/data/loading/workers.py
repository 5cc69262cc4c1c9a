"""The processes that load steps ahead of training: how many, how they send a batch, and when they end."""

import mmap
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from multiprocessing import reduction, resource_tracker
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from harken.data.loading.cache import UnnamedFile
from harken.data.loading.steps import StepBatches, StepLoader
from harken.errors import StoreError
from harken.signals import STOP_SIGNALS

_MOST_WORKERS = 8
_PIPED_BYTES = 2**16  # A tensor of up to this size is quicker to send through the pipe than as a file.


def count_workers(setting: int | Literal["auto"], device_type: str, num_devices: int) -> int:
    """For each of this machine's `num_devices` ranks."""
    if setting != "auto":
        return setting
    if device_type == "cpu":
        return 0  # A worker would take a core from the model.
    return min(_MOST_WORKERS, max(1, _cores_of_a_rank(num_devices) - 1))


def _cores_of_a_rank(num_devices: int) -> int:
    """Ranks share the cores that they may use, unless SLURM has bound each to its own part of the job's."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    on_node, per_task, num_tasks, num_nodes = (
        int(os.environ.get(f"SLURM_{name}", 1))
        for name in ("CPUS_ON_NODE", "CPUS_PER_TASK", "NTASKS", "NNODES")
    )
    return min(allowed, max(allowed, on_node, per_task * num_tasks // num_nodes) // num_devices)


def start_workers(loader: StepLoader, first_step: int, num_workers: int, pin: bool) -> Iterator[StepBatches]:
    """The steps from `first_step` on. The workers end when the iterator is dropped."""
    steps = DataLoader(
        _Reporting(loader),
        sampler=count(first_step),
        batch_size=None,
        num_workers=num_workers,
        pin_memory=pin,
        worker_init_fn=_set_up_worker,
    )
    with _stop_signals_blocked():
        return map(_raised, iter(steps))


class _Reporting(Dataset[StepBatches | StoreError]):
    """torch would put the worker's traceback into the message of an outage."""

    def __init__(self, loader: StepLoader) -> None:
        self._loader = loader

    def __getitem__(self, step: int) -> StepBatches | StoreError:
        try:
            return self._loader[step]
        except StoreError as error:
            return error


def _raised(step: StepBatches | StoreError) -> StepBatches:
    if isinstance(step, StoreError):
        raise step
    return step


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A process that starts meanwhile has them blocked in all its threads, from its first instant."""
    if sys.platform != "linux":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if multiprocessing.get_start_method() != "fork":
            resource_tracker.ensure_running()  # Starting it unblocks two of them.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _set_up_worker(_worker: int) -> None:
    """A terminal or a scheduler signals every process, and training needs its workers until it has saved."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    for number in STOP_SIGNALS - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # An older fork server passes on no mask.
        threading.Thread(target=_end_with_parent, daemon=True).start()
        reduction.register(Tensor, _pack)


def _end_with_parent() -> None:
    """SIGTERM counts only from the parent, which ends a stuck worker with it, and waits."""
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive():
        received = signal.sigtimedwait({signal.SIGTERM}, 0.2)
        if received and received.si_pid == parent.pid:
            break
    os._exit(0)


def _pack(tensor: Tensor) -> tuple[Any, ...]:
    """torch would send it through /dev/shm, and one step can be more than a container has there."""
    if tensor.nbytes <= _PIPED_BYTES:
        return torch.tensor, (tensor.numpy(),)
    file = UnnamedFile.in_memory()
    with open(file.descriptor, "wb", closefd=False) as stream:
        stream.write(tensor.contiguous().numpy().data)
    return _unpack, (file, tensor.dtype, tensor.shape)


def _unpack(file: UnnamedFile, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    pages = mmap.mmap(file.descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
