"""Fused CPU kernels for packed frames. Each stands in for plain torch in the layer that calls it."""
