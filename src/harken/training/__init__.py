"""The Lightning module and everything around a run."""
