"""Speech encoders behind one contract."""

from harken.encoders import conformer, lstm, pretrained, transformer  # noqa: F401  They register their kinds.
from harken.encoders.base import ENCODERS, Encoder, EncoderSpec

__all__ = ["ENCODERS", "Encoder", "EncoderSpec"]
