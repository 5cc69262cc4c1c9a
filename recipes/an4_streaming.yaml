# A tiny Conformer with CTC on AN4, from scratch, for whole clips and for live audio.
defaults:
  - override /data: an4
  - override /encoder: conformer
  - override /model: ctc
  - override /optimizer: muon
  - override /tokenizer: bpe

baseline:
  target: 7.0
  tolerance: 2.0
  source: Harken's goal on whole clips. In chunks of 320 ms it is 8. The tolerance is the noise of 773 test words.
  parameters: 939432
  departures:
    - The dev set is 6 held-out speakers.
  measured:
    wer: {1: 5.43}
    minutes: 10.9
    command: harken reproduce an4_streaming data.root=AN4
    commit: "ea2057a"
    data_fingerprint: "1a23177eea87efe2a0d727722caf043b"
    hardware: One thread of an AMD EPYC (Zen 5) beside other work, in fp32.

size: tiny
data: {dev_share: 0.08, split_seed: 0, normalizer: none}
augment: {speeds: [0.85, 0.9, 0.95, 1, 1.05, 1.1, 1.15]}
tokenizer: {kind: bpe, vocab_size: 464}  # Enough for every word to become one token.
encoder:
  kind: conformer
  streaming: true
  chunks: {left_seconds: 1.28, shortest_seconds: 0.08, longest_seconds: 1.28, whole_share: 0.3}
  features: {kind: fbank, dim: 80, window_seconds: 0.025, hop_seconds: 0.01, normalization: global, gain_db: 10}
  spec_augment:
    {frequency_masks: 2, frequency_share: 0.05, time_masks_per_second: 1, time_mask_seconds: 0.08, time_share: 0.2}
  subsampling: {kind: depthwise, factor: 8, channels: 32}
  num_layers: 4
  dim: 96
  num_heads: 4
  expansion: 4
  kernel_size: 5
  positions: rotary
  dropout: 0.05
model: {kind: ctc, intermediate_weight: 0, consistency_weight: 0}
optimizer: {kind: muon, lr: 6.0e-3, weight_decay: 0.1, betas: [0.9, 0.98], momentum: 0.95, clip_norm: 5}
schedule: {warmup_share: 0.1, decay: trapezoid, mask_in_warmup: false}
averaging: {share: 0.1}
batch: {seconds: 30}
trainer: {max_steps: 5850}
