"""Says when the kernels can be used, and calls them."""

import ctypes
import subprocess
from functools import cache

import torch
from torch import Tensor
from torch.nn import Parameter

from harken.nn import fast_paths
from harken.nn.kernels.building import load

_WIDEST_VECTOR = 16


def takes(data: Tensor, channels: int = _WIDEST_VECTOR) -> bool:
    """Whether the kernels can stand in for torch on `data`, with `channels` running along their vectors."""
    return (
        data.is_cpu
        and not torch.compiler.is_compiling()
        and type(data) in (Tensor, Parameter)
        and data.dtype == torch.float32
        and channels % _WIDEST_VECTOR == 0
        and not torch.is_autocast_enabled("cpu")
        and fast_paths.KERNELS.on
        and _library() is not None
    )


@cache
def outruns_torch() -> bool:
    """Whether the kernels' matrix product is the faster one on this CPU."""
    return (kernels := _library()) is not None and bool(kernels.outruns_torch())


def call(name: str, *arguments: Tensor | int | float | None) -> None:
    """A tensor becomes a pointer, an int an int64, and a float a double."""
    getattr(_library(), name)(torch.get_num_threads(), *map(_to_c, arguments))


def draw_seed(rate: float) -> int:
    """For a dropout mask. It comes from torch's generator, so `torch.manual_seed` fixes it."""
    return int(torch.randint(2**62, ())) if rate else 0


def _to_c(value: Tensor | int | float | None) -> object:
    if value is None:
        return None
    if isinstance(value, int | float):
        return ctypes.c_int64(value) if isinstance(value, int) else ctypes.c_double(value)
    if not (value.is_cpu and value.is_contiguous() and value.dtype in (torch.float32, torch.int64)):
        raise ValueError(f"A kernel takes contiguous fp32 on the host, not {value.dtype} on {value.device}.")
    return ctypes.c_void_p(value.data_ptr())


@cache
def _library() -> ctypes.CDLL | None:
    try:
        return load(torch.backends.cpu.get_cpu_capability())
    except (OSError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", "") or error).strip().splitlines()[0]
        fast_paths.KERNELS.give_up(f"install g++, or name a C++ compiler with OpenMP in CXX: {cause}")
        return None
