"""Encoders from transformers, behind the same contract as the native ones."""

from harken.encoders.pretrained.spec import PretrainedEncoderSpec

__all__ = ["PretrainedEncoderSpec"]
