"""Searches over a model's output."""
