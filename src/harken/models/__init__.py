"""Recognisers behind one contract."""

from harken.models import ctc, ctc_attention, pretrained_transducer, slam, speech_llm, transducer, whisper  # noqa: F401  They register their kinds.
from harken.models.base import MODELS, Architecture, Loss, Model, ModelSpec, Rejection, SpeechFacts

__all__ = ["MODELS", "Architecture", "Loss", "Model", "ModelSpec", "Rejection", "SpeechFacts"]
