# SLAM-ASR on AN4: whisper-tiny's encoder and SmolLM2-135M, both frozen.
defaults:
  - override /data: an4
  - override /encoder: pretrained
  - override /model: slam
  - override /optimizer: adamw
  - override /tokenizer: null

baseline:
  target: 10.0
  tolerance: 0
  source: No figure is published. The target is Harken's goal.
  parameters: 5115008
  measured:
    wer: {1: 6.47}
    minutes: 23.6
    command: harken reproduce an4_slam_asr data.root=AN4
    commit: "03b93be"
    data_fingerprint: "1a23177eea87efe2a0d727722caf043b"
    hardware: One thread of an Intel Xeon (Ice Lake, 2.6 GHz) beside other work, in fp32.

size: tiny
pretrained_lr_factor: null
data: {dev_share: 0.08, split_seed: 0, normalizer: default}
augment: {speeds: [0.9, 1.0, 1.1]}
encoder:
  kind: pretrained
  source: openai/whisper-tiny
  revision: 169d4a4341b33bc18d8881c4b69c2e104e1cc0af
  window: true_length
  frozen: true
model:
  kind: slam
  llm: {source: HuggingFaceTB/SmolLM2-135M-Instruct, revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac}
  projector: {kind: stack, factor: 5, hidden_dim: 2048}
  match_embedding_scale: true
  ctc_weight: 0.3
  prompt: {template: "Speech:{audio}\nTranscript:", chat: false}
optimizer: {kind: adamw, lr: 1.0e-3, lr_factors: {}, weight_decay: 0.01, betas: [0.9, 0.98], clip_norm: 1.0}
schedule: {first_stage_share: 0.5, warmup_share: 0.1, decay: linear, mask_in_warmup: false}
averaging: {share: 0.1}
batch: {seconds: 15}
trainer: {max_steps: 1400}
