"""Reading audio and precomputed features."""
