# A Conformer with CTC and a Transformer decoder, from scratch, on any corpus.
defaults:
  - override /encoder: conformer
  - override /model: ctc_attention
