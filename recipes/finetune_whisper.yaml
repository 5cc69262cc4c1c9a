# Whisper, fine-tuned whole or with LoRA.
defaults:
  - override /encoder: whisper
  - override /model: whisper
  - override /optimizer: adamw
  - override /tokenizer: null

size: small
pretrained_lr_factor: null
encoder:
  window: full
  lora: ${model.lora}
  checkpointing: ${model.checkpointing}
model:
  lora: null
  checkpointing: false
  join_clips: true
  timestamp_share: 0.5
  prompt_share: 0.25
optimizer:
  lr_factors: {lora: 10}
  clip_norm: 1.0
sizes:
  tiny: {optimizer: {lr: 5.0e-5}}
  small: {optimizer: {lr: 3.0e-5}}
  medium: {optimizer: {lr: 1.0e-5}}
  large: {optimizer: {lr: 1.0e-5}}
auto:
  batch_seconds: [[1, 25], [10, 100], [100, 400]]
  epochs: [[0.7, 1], [10, 4]]
  min_steps: 100
