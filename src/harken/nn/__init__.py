"""Layers that encoders and models are built from."""
