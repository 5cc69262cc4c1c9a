# A frozen speech encoder and an LLM. It reads the encoder's CTC head, or else the frames of a projector.
defaults:
  - override /encoder: for_slam
  - override /model: slam
  - override /optimizer: adamw
  - override /tokenizer: null

size: medium
encoder:
  frozen: true
model:
  link: auto
  ctc_check: auto
  ctc_weight: 0.3
data:
  normalizer: default
optimizer:
  lr: 1.0e-3
  lr_factors: {encoder: 0.03}
  clip_norm: 1.0
schedule:
  first_stage_share: 0.5
auto:
  batch_seconds: [[1, 15], [100, 120], [1000, 400]]
  epochs: [[1, 9], [100, 5], [1000, 3]]
  min_steps: 600
  adapting:  # With the CTC link, or from a model that has been trained.
    epochs: [[1, 0.5], [5, 1]]
    min_steps: 100

sizes:
  tiny: {optimizer: {lr_factors: {lora: 1.0}}}
  small: {optimizer: {lr_factors: {lora: 0.5}}}
  medium: {optimizer: {lr_factors: {lora: 0.2}}}
  large: {optimizer: {lr_factors: {lora: 0.2}}}
