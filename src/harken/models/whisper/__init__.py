"""OpenAI's Whisper, whole: its encoder with its own decoder."""

from harken.models.whisper.spec import WhisperSpec

__all__ = ["WhisperSpec"]
