"""Precomputed features: a `.npy` of frames by dimensions."""

import threading
import warnings
from tokenize import TokenError

import numpy as np

from harken.audio import faults
from harken.audio.faults import AudioError
from harken.audio.source import Source
from harken.audio.storage import regular_file_size

_FILTERS = threading.Lock()  # Two threads within `catch_warnings` may leave every warning ignored for good.


def map_features(source: Source) -> np.ndarray:
    """Map the array. Unlike loading, that cannot unpickle, or allocate what a wrong header asks for."""
    regular_file_size(source.path)
    if source.offset or source.channel:
        raise _invalid("holds features, which have no offset or channel", "Save the clip's own frames")
    try:
        with _FILTERS, warnings.catch_warnings(action="ignore"):
            frames = np.lib.format.open_memmap(source.path, mode="r")
    except (ValueError, EOFError, OverflowError, SyntaxError, TypeError, TokenError):
        raise _invalid("is not a complete .npy file of numbers", "Write it with numpy.save") from None
    if frames.ndim != 2 or frames.dtype.kind not in "fiu":
        raise _invalid(
            f"holds {frames.dtype} of shape {frames.shape}", "Save real numbers, as frames by dimensions"
        )
    if not frames.size:
        raise faults.empty()
    if frames.size > faults.MAX_SAMPLES:
        raise AudioError(
            "too_large", f"holds {frames.size:,} values, and the limit is {faults.MAX_SAMPLES:,}. Split it."
        )
    return frames


def _invalid(fault: str, remedy: str) -> AudioError:
    return AudioError("invalid_features", f"{fault}. {remedy}.")
