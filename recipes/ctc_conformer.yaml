# A Conformer with CTC, from scratch, on any corpus.
defaults:
  - override /encoder: conformer
  - override /model: ctc
