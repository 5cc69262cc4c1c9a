# NeMo's medium Conformer-CTC on 960 hours of LibriSpeech.
defaults:
  - override /data: librispeech960
  - override /encoder: conformer
  - override /model: ctc
  - override /optimizer: adamw
  - override /tokenizer: unigram

baseline:
  target: 3.0
  tolerance: 0.3
  test_set: test-clean
  source: >-
    NeMo's docs/source/asr/data/scores/en/conformer_en.csv and examples/asr/conf/conformer/conformer_ctc_bpe.yaml:
    3.0 on test-clean and 7.3 on test-other.
  parameters: 30538625
  departures:
    - A step has 24,600 s of audio, which is 2,000 utterances of the mean length.
    - One scale normalises all of an utterance's bands, where NeMo has one for each. There is no dither.
    - BatchNorm's statistics are those of a device's batch, where NeMo shares them among devices.
    - The source states no averaging. A running average of the weights is chosen on dev.

size: medium
data: {normalizer: none, max_seconds: 16.7}
augment: {speeds: [1.0]}
tokenizer: {kind: unigram, vocab_size: 128}
encoder:
  kind: conformer
  features: {kind: log_mel, dim: 80, window_seconds: 0.025, hop_seconds: 0.01, normalization: utterance}
  # 27 of the 80 bands, and 5% of the clip.
  spec_augment:
    {frequency_masks: 2, frequency_share: 0.3375, time_masks: 5, time_mask_seconds: 100, time_share: 0.05, warp_frames: 0}
  subsampling: {kind: plain, factor: 4, channels: 256}
  num_layers: 18
  dim: 256
  num_heads: 4
  expansion: 4
  kernel_size: 31
  positions: relative
  convolution_norm: batch
  dropout: 0.1
  attention_dropout: 0.1
model: {kind: ctc, intermediate_weight: 0, consistency_weight: 0}
optimizer: {kind: adamw, lr: 3.1e-3, weight_decay: 1.0e-3, betas: [0.9, 0.98], clip_norm: null}
schedule: {warmup_steps: 10000, decay: inverse_sqrt, mask_in_warmup: true}
averaging: {share: 0.1}
batch: {seconds: 24600}
trainer: {max_steps: null, max_epochs: 1000}
