# A bidirectional LSTM with CTC, from scratch, on any corpus.
defaults:
  - override /encoder: lstm
  - override /model: ctc
