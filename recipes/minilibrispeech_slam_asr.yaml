# SLAM-ASR on 5 hours of LibriSpeech: SmolLM2-135M, with LoRA, reads the CTC head of a frozen wav2vec2-base.
defaults:
  - override /data: librispeech5
  - override /encoder: pretrained
  - override /model: slam
  - override /optimizer: adamw
  - override /tokenizer: null

baseline:
  target: 6.0
  tolerance: 0
  source: No figure is published. The target is Harken's goal, and the encoder's own WER on test-clean is 3.4.
  parameters: 13932800
  measured:
    wer: {1: 3.74}
    minutes: 66.9
    command: harken train recipe=minilibrispeech_slam_asr data.train=train-clean-5 data.test=test-clean-sample
    commit: "ea2057a"
    data_fingerprint: "a58f07ae224633e0f7eb216d92f60c60"
    hardware: One thread of an AMD EPYC (Zen 5) beside other work, in fp32.

size: tiny
pretrained_lr_factor: null
data: {dev_share: 0.04, split_seed: 0, normalizer: default}
augment: {speeds: [0.9, 1.0, 1.1]}
encoder:
  kind: pretrained
  source: facebook/wav2vec2-base-960h
  revision: 22aad52d435eb6dbaf354bdad9b0da84ce7d6156
  frozen: true
model:
  kind: slam
  llm:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    lora: {rank: 16, alpha: 32}
  link: ctc
  ctc_link: {temperature: 2.0, noise: 0.1}
  ctc_check: flag  # So every text that is scored is the LLM's own.
  projector: {kind: stack, factor: 5, hidden_dim: 2048}
  match_embedding_scale: true
  ctc_weight: 0.3
  prompt: {template: "Speech:{audio}\nTranscript:", chat: false, hotwords: {share: 0.25, most: 20}}
optimizer: {kind: adamw, lr: 1.0e-3, lr_factors: {}, weight_decay: 0.01, betas: [0.9, 0.98], clip_norm: 1.0}
schedule: {first_stage_share: 0.5, warmup_share: 0.1, decay: linear, mask_in_warmup: false}
averaging: {share: 0.1}
validation: {every_steps: 250}
batch: {seconds: 30}
trainer: {max_steps: 500}
