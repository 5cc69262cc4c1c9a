# A tiny Conformer TDT on AN4, from scratch.
defaults:
  - override /data: an4
  - override /encoder: conformer
  - override /model: transducer
  - override /optimizer: muon
  - override /tokenizer: bpe

baseline:
  target: 6.5
  tolerance: 2.0
  source: Harken's goal for the mean of three seeds. The tolerance is the noise of 773 test words.
  parameters: 1086037
  departures:
    - The dev set is 6 held-out speakers.
  measured:
    wer: {1: 6.08, 2: 5.05, 3: 5.05}
    minutes: 6.8
    command: harken reproduce an4_transducer data.root=AN4 seed=N
    commit: "0717d17"
    data_fingerprint: "1a23177eea87efe2a0d727722caf043b"
    hardware: One thread of an AMD EPYC (Zen 5) beside other work, in fp32.

size: tiny
data: {dev_share: 0.08, split_seed: 0, normalizer: none}
augment: {speeds: [0.85, 0.9, 0.95, 1, 1.05, 1.1, 1.15]}
tokenizer: {kind: bpe, vocab_size: 464}  # Enough for every word to become one token.
encoder:
  kind: conformer
  features: {kind: log_mel, dim: 80, window_seconds: 0.025, hop_seconds: 0.01, normalization: utterance}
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
model:
  kind: transducer
  predictor: {kind: stateless, dim: 96, context: 2, dropout: 0.3}
  joiner_dim: 128
  durations: [0, 1, 2, 3, 4]
  loss: exact
  ctc_weight: 0.5
  search: {beam: 4, ctc_weight: 0.5}
optimizer: {kind: muon, lr: 6.0e-3, weight_decay: 0.2, betas: [0.9, 0.98], momentum: 0.95, clip_norm: 5}
schedule: {warmup_share: 0.1, decay: trapezoid, mask_in_warmup: false}
averaging: {share: 0.1}
batch: {seconds: 30}
trainer: {max_steps: 4000}
