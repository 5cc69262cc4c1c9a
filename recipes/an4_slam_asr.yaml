# SLAM-ASR on AN4: SmolLM2-135M, with LoRA, reads the CTC head of a frozen Parakeet.
defaults:
  - override /data: an4
  - override /encoder: pretrained
  - override /model: slam
  - override /optimizer: adamw
  - override /tokenizer: null

baseline:
  target: 6.5
  tolerance: 0
  source: No figure is published. The target is Harken's goal.
  parameters: 8165632
  measured:
    wer: {1: 1.29, 2: 1.81, 3: 1.94}
    minutes: 12.6
    command: harken reproduce an4_slam_asr data.root=AN4 seed=N
    commit: "fc6ec37"
    data_fingerprint: "1a23177eea87efe2a0d727722caf043b"
    hardware: One thread of an AMD EPYC (Zen 3) beside other work, in fp32.

size: tiny
pretrained_lr_factor: null
data: {dev_share: 0.08, split_seed: 0, normalizer: default}
augment: {speeds: [0.9, 1.0, 1.1]}
encoder:
  kind: pretrained
  source: nvidia/parakeet-ctc-0.6b
  revision: ad09ba1cc62743fbc9814de5d2016fca9096485a
  frozen: true
model:
  kind: slam
  llm:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    lora: {rank: 16, alpha: 32}
  link: ctc
  ctc_link: {temperature: 2.0, noise: 0.1}
  ctc_check: replace
  projector: {kind: stack, factor: 1, hidden_dim: 2048}
  match_embedding_scale: true
  ctc_weight: 0.3
  prompt: {template: "Speech:{audio}\nTranscript:", chat: false, hotwords: {share: 0.25, most: 20}}
optimizer: {kind: adamw, lr: 1.0e-3, lr_factors: {}, weight_decay: 0.01, betas: [0.9, 0.98], clip_norm: 1.0}
schedule: {first_stage_share: 0.5, warmup_share: 0.1, decay: linear, mask_in_warmup: false}
averaging: {share: 0.1}
batch: {seconds: 15}
trainer: {max_steps: 100}
