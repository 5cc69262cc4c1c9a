# A frozen speech encoder and a frozen LLM, joined by a projector that is trained.
defaults:
  - override /encoder: whisper
  - override /model: slam
  - override /optimizer: adamw
  - override /tokenizer: null

size: medium
encoder:
  frozen: true
data:
  normalizer: default
optimizer:
  lr: 1.0e-3
  lr_factors: {encoder: 0.03, lora: 0.2}
  clip_norm: 1.0
schedule:
  first_stage_share: 0.7
pace:
  batch_seconds: [[1, 30], [100, 120], [1000, 400]]
  epochs: [[1, 13], [100, 8], [1000, 3]]
  min_steps: 600
  adapting:
    epochs: [[1, 4], [100, 2.5], [1000, 1]]
    min_steps: 200
