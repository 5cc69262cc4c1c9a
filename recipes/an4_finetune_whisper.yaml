# whisper-tiny, fine-tuned whole on AN4.
defaults:
  - override /data: an4
  - override /encoder: pretrained
  - override /model: whisper
  - override /optimizer: adamw
  - override /tokenizer: null

baseline:
  target: 6.0
  tolerance: 2.0
  source: No figure is published. The target is Harken's goal, and the tolerance the noise of 773 test words.
  parameters: 36649344
  measured:
    wer: {1: 4.66}
    minutes: 21.8
    command: harken reproduce an4_finetune_whisper data.root=AN4
    commit: "f369578"
    data_fingerprint: "1a23177eea87efe2a0d727722caf043b"
    hardware: One thread of an Intel Xeon (Ice Lake, 2.6 GHz) beside other work, in fp32.

size: tiny
pretrained_lr_factor: null
data: {dev_share: 0.08, split_seed: 0, normalizer: none}
augment: {speeds: [0.9, 1.0, 1.1]}
encoder:
  kind: pretrained
  source: openai/whisper-tiny
  revision: 169d4a4341b33bc18d8881c4b69c2e104e1cc0af
  window: full
  freeze_convolutions: true
  layerdrop: 0
  spec_augment:
    {frequency_masks: 2, frequency_share: 0.1, time_masks_per_second: 1, time_mask_seconds: 0.15, time_share: 0.2}
model: {kind: whisper, language: en, task: transcribe, label_smoothing: 0}
optimizer: {kind: adamw, lr: 1.0e-4, lr_factors: {}, weight_decay: 0.01, betas: [0.9, 0.98], clip_norm: 1.0}
schedule: {first_stage_share: 0, warmup_share: 0.1, decay: linear, mask_in_warmup: false}
averaging: {share: 0.1}
batch: {seconds: 10}
trainer: {max_steps: 150}
