"""Models for other runtimes, with a file for each target. Each export checks itself against the original."""

from harken.inference.export import onnx, sherpa_onnx, transformers  # noqa: F401  They register their targets.
from harken.inference.export.base import EXPORTS, Target, export

__all__ = ["EXPORTS", "Target", "export"]
