"""Reads every row and clip of a corpus once, before training, and says which cannot be used and why."""

from harken.data.audit.auditing import Audit, audit
from harken.data.audit.overlapping import Overlap, overlap

__all__ = ["Audit", "Overlap", "audit", "overlap"]
