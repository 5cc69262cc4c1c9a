# A Transformer with CTC, from scratch, on any corpus.
defaults:
  - override /encoder: transformer
  - override /model: ctc
