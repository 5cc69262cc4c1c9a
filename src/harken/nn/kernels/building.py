"""Compiles the kernels the first time that a machine needs them."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from harken.files import cache_folder, replacing

_SOURCES = sorted(file for file in Path(__file__).parent.iterdir() if file.suffix in (".cpp", ".h"))
_FLAGS = "-std=c++17", "-O3", "-fopenmp", "-fPIC", "-shared", "-Wno-psabi"
# Not -march=native: the machines of a cluster share a cache, and may differ.
_VECTOR_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}


def load(capability: str) -> ctypes.CDLL:
    """The library for CPUs of this capability.

    A cached one is named for its inputs and its content, because loading a damaged one kills the process.
    """
    flags, folder = (*_FLAGS, *_VECTOR_FLAGS.get(capability, ())), cache_folder() / "kernels"
    inputs = flags, platform.machine(), platform.libc_ver(), [file.read_bytes() for file in _SOURCES]
    name = _digest(repr(inputs).encode())
    with suppress(OSError):
        for file in folder.glob(f"{name}-*.so"):
            if file.stem == f"{name}-{_digest(file.read_bytes())}":
                return ctypes.CDLL(str(file))
    with tempfile.TemporaryDirectory() as scratch:
        content = _compile(flags, built := Path(scratch, "kernels.so"))
        with suppress(OSError):  # Without a cache that can be written, each process compiles.
            with replacing(kept := folder / f"{name}-{_digest(content)}.so") as draft:
                draft.write_bytes(content)
            return ctypes.CDLL(str(kept))
        return ctypes.CDLL(str(built))


def _compile(flags: tuple[str, ...], out: Path) -> bytes:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    whole = "".join(f'#include "{file.name}"\n' for file in _SOURCES if file.suffix == ".cpp")
    command = [*compiler, *flags, f"-I{_SOURCES[0].parent}", "-xc++", "-", "-o", str(out)]
    subprocess.run(command, input=whole, capture_output=True, text=True, check=True)
    return out.read_bytes()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
