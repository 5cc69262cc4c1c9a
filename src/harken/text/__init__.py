"""Tokenizers and normalisers."""
