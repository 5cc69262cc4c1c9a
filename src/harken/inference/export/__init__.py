"""Models for other runtimes. Each export checks itself against the original."""
