# ESPnet's Conformer-CTC on 100 hours of LibriSpeech.
defaults:
  - override /data: librispeech100
  - override /encoder: conformer
  - override /model: ctc
  - override /optimizer: adamw
  - override /tokenizer: unigram

baseline:
  target: 7.9
  tolerance: 0.4
  test_set: test-clean
  source: >-
    ESPnet's pull request 4084 and egs2/librispeech_100/asr1/conf/tuning/train_conformer_ctc.yaml: 7.9 on test-clean
    and 21.4 on test-other. With model.intermediate_blocks=[6,12] and model.intermediate_weight=0.66, 7.1 and 20.3.
  parameters: 30582829
  departures:
    - The source does not give its vocabulary. These 300 units are those of its ESPnet1 twin.
    - The window is 25 ms long.
    - A running average of the weights, chosen on dev, takes the place of the mean of the ten best checkpoints.
    - The weight decay is decoupled, as in AdamW. The loss is a mean over tokens, so clipping acts less often.
    - The subsampler pads in frequency, and keeps 20 bands where ESPnet keeps 19. No norm follows the last block's own.
    - BatchNorm's statistics are those of a device's batch, so batch.device_seconds and the devices affect the result.
    - The global statistics come from 1,000 clips, and the time warp is linear.
    - Each pass draws one of the three speeds for a clip, so three passes stand for one of ESPnet's epochs.

size: medium
data: {normalizer: none}
augment: {speeds: [0.9, 1.0, 1.1]}
tokenizer: {kind: unigram, vocab_size: 300}
encoder:
  kind: conformer
  features: {kind: log_mel, dim: 80, window_seconds: 0.025, hop_seconds: 0.008, normalization: global}
  # 27 of the 80 bands, and 5% of the clip.
  spec_augment:
    {frequency_masks: 2, frequency_share: 0.3375, time_masks: 5, time_mask_seconds: 100, time_share: 0.05, warp_frames: 5}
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
optimizer: {kind: adamw, lr: 2.0e-3, weight_decay: 1.0e-6, betas: [0.9, 0.999], clip_norm: 5}
schedule: {warmup_steps: 15000, decay: inverse_sqrt, mask_in_warmup: true}
averaging: {share: 0.1}
batch: {seconds: 1800}
trainer: {max_steps: null, max_epochs: 180}
