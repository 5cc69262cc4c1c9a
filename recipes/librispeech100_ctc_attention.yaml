# ESPnet's Conformer with CTC and attention on 100 hours of LibriSpeech.
defaults:
  - override /data: librispeech100
  - override /encoder: conformer
  - override /model: ctc_attention
  - override /optimizer: adamw
  - override /tokenizer: unigram

baseline:
  target: 6.5
  tolerance: 0.4
  test_set: test-clean
  source: "ESPnet's egs2/librispeech_100/asr1/README.md: 6.5 on test-clean and 17.3 on test-other."
  parameters: 34295314
  departures:
    - A running average of the weights, chosen on dev, takes the place of the mean of the ten best checkpoints.
    - The weight decay is decoupled, as in AdamW. The loss is a mean over tokens, so clipping acts less often.
    - The subsampler pads in frequency, and keeps 20 bands where ESPnet keeps 19. No norm follows the last block's own.
    - BatchNorm's statistics are those of a device's batch, so batch.device_seconds and the devices affect the result.
    - The global statistics come from 1,000 clips, and the time warp is linear.
    - Each pass draws one of the three speeds for a clip, so three passes stand for one of ESPnet's epochs.

size: medium
data: {normalizer: none}
augment: {speeds: [0.9, 1.0, 1.1]}
tokenizer: {kind: unigram, vocab_size: 5000}
encoder:
  kind: conformer
  features: {kind: log_mel, dim: 80, window_seconds: 0.025, hop_seconds: 0.01, normalization: global}
  # 27 of the 80 bands, and 5% of the clip.
  spec_augment:
    {frequency_masks: 2, frequency_share: 0.3375, time_masks: 5, time_mask_seconds: 100, time_share: 0.05, warp_frames: 5}
  subsampling: {kind: plain, factor: 4, channels: 256}
  num_layers: 12
  dim: 256
  num_heads: 4
  expansion: 4
  kernel_size: 31
  positions: relative
  convolution_norm: batch
  dropout: 0.1
  attention_dropout: 0.1
model:
  kind: ctc_attention
  decoder: {num_layers: 6, num_heads: 4, expansion: 8, dropout: 0.1, memory_positions: false}
  ctc_weight: 0.3
  label_smoothing: 0.1
  search: {method: joint, beam: 20, ctc_weight: 0.3}
optimizer: {kind: adamw, lr: 2.0e-3, weight_decay: 1.0e-6, betas: [0.9, 0.999], clip_norm: 5}
schedule: {warmup_steps: 15000, decay: inverse_sqrt, mask_in_warmup: true}
averaging: {share: 0.1}
batch: {seconds: 1900}
trainer: {max_steps: null, max_epochs: 210}
