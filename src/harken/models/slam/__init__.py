"""SLAM-ASR: a speech encoder, a projector, and a causal language model that writes the transcript."""

from harken.models.slam.spec import SlamSpec

__all__ = ["SlamSpec"]
