# A released speech LLM, Qwen3-ASR or Granite Speech, fine-tuned with LoRA.
defaults:
  - override /encoder: for_speech_llm
  - override /model: speech_llm
  - override /optimizer: adamw
  - override /tokenizer: null

size: small
pretrained_lr_factor: null
encoder:
  frozen: true
optimizer:
  lr: 2.0e-5
  lr_factors: {lora: 10}
  clip_norm: 1.0
auto:
  batch_seconds: [[1, 20], [10, 100], [100, 400]]
  epochs: [[1, 2], [100, 2], [1000, 1]]
  min_steps: 150
