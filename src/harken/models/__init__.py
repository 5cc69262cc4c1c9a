"""Recognisers behind one contract."""

from harken.models import ctc  # noqa: F401  It registers its kind.
from harken.models.architecture import Architecture
from harken.models.base import MODELS, Loss, Model, ModelSpec, Rejection

__all__ = ["MODELS", "Architecture", "Loss", "Model", "ModelSpec", "Rejection"]
