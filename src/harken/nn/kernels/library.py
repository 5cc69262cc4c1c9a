"""Compiles the kernels the first time that a machine needs them, and calls them."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from harken.files import cache_folder, replacing
from harken.nn import fast_paths

log = logging.getLogger(__name__)

_WIDEST_VECTOR = 16
_FLAGS = "-std=c++17", "-O3", "-fopenmp", "-fPIC", "-shared", "-Wno-psabi"
# Not -march=native: the machines of a cluster share a cache, and may differ.
_VECTOR_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}


def takes(data: Tensor, channels: int = _WIDEST_VECTOR) -> bool:
    """Whether the kernels can stand in for torch on `data`, with `channels` running along their vectors."""
    return (
        data.is_cpu
        and not torch.compiler.is_compiling()
        and type(data) is Tensor
        and data.dtype == torch.float32
        and channels % _WIDEST_VECTOR == 0
        and not torch.is_autocast_enabled("cpu")
        and fast_paths.KERNELS.on
        and _library() is not None
    )


def call(name: str, *arguments: Tensor | int | float | None) -> None:
    """A tensor becomes a pointer, an int an int64, and a float a double."""
    getattr(_library(), name)(torch.get_num_threads(), *map(_to_c, arguments))


def draw_seed(rate: float) -> int:
    """For a dropout mask. It comes from torch's generator, so `torch.manual_seed` fixes it."""
    return int(torch.randint(2**62, ())) if rate else 0


def _to_c(value: Tensor | int | float | None) -> object:
    if not isinstance(value, Tensor):
        return (
            value
            if value is None
            else (ctypes.c_double if isinstance(value, float) else ctypes.c_int64)(value)
        )
    if not (value.is_cpu and value.is_contiguous() and value.dtype in (torch.float32, torch.int64)):
        raise ValueError(f"A kernel takes contiguous fp32 on the host, not {value.dtype} on {value.device}.")
    return ctypes.c_void_p(value.data_ptr())


@cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(build(torch.backends.cpu.get_cpu_capability())))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", "") or error).strip().splitlines()[0]
        log.warning(
            f"The fast CPU kernels cannot be built ({cause}), so slower plain torch runs instead. "
            "Install g++, or name a C++ compiler with OpenMP in CXX."
        )
        return None


def build(capability: str) -> Path:
    """The shared library for CPUs of this capability, from the cache if it is there."""
    sources = sorted(file for file in Path(__file__).parent.iterdir() if file.suffix in (".cpp", ".h"))
    flags = *_FLAGS, *_VECTOR_FLAGS.get(capability, ())
    identity = repr((flags, platform.machine(), platform.libc_ver(), [file.read_bytes() for file in sources]))
    built = cache_folder() / "kernels" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    if not built.exists():
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        whole = "".join(f'#include "{file.name}"\n' for file in sources if file.suffix == ".cpp")
        with replacing(built) as draft:
            command = [*compiler, *flags, f"-I{sources[0].parent}", "-xc++", "-", "-o", str(draft)]
            subprocess.run(command, input=whole, capture_output=True, text=True, check=True)
    return built
