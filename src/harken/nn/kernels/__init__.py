"""Fused CPU kernels for packed frames. Each stands in for a few lines of plain torch in the layer that calls it."""
