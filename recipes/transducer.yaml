# A Conformer transducer, from scratch, on any corpus.
defaults:
  - override /encoder: conformer
  - override /model: transducer

model:
  durations: auto  # TDT, unless it streams. On AN4's dev set, an RNN-T joiner dropped twice as many words.
  loss: auto
  search: {beam: auto}

# On little data the predictor overrules the audio. More CTC and dropout take AN4's dev WER from 10.6 to 8.0.
# At `tiny`, the weight decay and the length are those of ctc_attention.
sizes:
  tiny:
    model: {ctc_weight: 0.5, predictor: {dropout: 0.3}, search: {ctc_weight: 0.5}}
    optimizer: {weight_decay: 0.2}
  small: {model: {ctc_weight: 0.3}}
  medium: {model: {ctc_weight: 0.3}}
  large: {model: {ctc_weight: 0.3}}
auto:
  epochs: [[0.45, 25], [0.6, 51.4], [1, 51.4], [100, 100]]
