"""Models from transformers: finding, loading and adapting them. The library is imported only on use."""
