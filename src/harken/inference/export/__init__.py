"""Models for other runtimes, with a file for each target. Each export checks itself against the original."""

from harken.inference.export import (  # noqa: F401  They register their targets.
    ctranslate2,
    onnx,
    sherpa_onnx,
    transformers,
    whisper_cpp,
)
from harken.inference.export.base import EXPORTS, Target, export

__all__ = ["EXPORTS", "Target", "export"]
