"""Saving, loading, using and evaluating a model."""
