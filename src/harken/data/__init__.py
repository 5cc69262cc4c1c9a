"""Corpora: reading, checking, planning and loading."""
