# Whisper, fine-tuned whole or with LoRA.
defaults:
  - override /encoder: whisper
  - override /model: whisper
  - override /optimizer: adamw
  - override /tokenizer: null

size: small
encoder:
  window: full
  lora: ${model.lora}
  checkpointing: ${model.checkpointing}
model:
  lora: null
  checkpointing: false
optimizer:
  lr: 5.0e-5
  lr_factors: {lora: 10}
  clip_norm: 1.0
pace:
  batch_seconds: [[1, 10], [10, 100], [100, 400]]
  epochs: [[0.7, 0.6], [10, 4]]
  min_steps: 150
