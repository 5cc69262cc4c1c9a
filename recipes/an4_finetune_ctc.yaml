# wav2vec2-base-960h, fine-tuned on AN4 with the CTC head that it came with.
defaults:
  - override /data: an4
  - override /encoder: pretrained
  - override /model: ctc
  - override /optimizer: adamw
  - override /tokenizer: character

baseline:
  target: 6.6
  tolerance: 0
  source: No figure is published. The target is half of the untouched model's test WER, 13.2.
  parameters: 90192797
  measured:
    wer: {1: 2.72}
    minutes: 13.7
    command: harken reproduce an4_finetune_ctc data.root=AN4
    commit: "f369578"
    data_fingerprint: "1a23177eea87efe2a0d727722caf043b"
    hardware: One thread of an Intel Xeon (Ice Lake, 2.6 GHz) beside other work, in fp32.

size: tiny
pretrained_lr_factor: null
data: {dev_share: 0.08, split_seed: 0, normalizer: default}
augment: {speeds: [0.9, 1.0, 1.1]}
tokenizer: {kind: character}
encoder:
  kind: pretrained
  source: facebook/wav2vec2-base-960h
  revision: 22aad52d435eb6dbaf354bdad9b0da84ce7d6156
  freeze_convolutions: true
  layerdrop: 0
  spec_augment:
    {frequency_masks: 2, frequency_share: 0.1, time_masks_per_second: 1, time_mask_seconds: 0.15, time_share: 0.2}
model: {kind: ctc, head: auto}
optimizer: {kind: adamw, lr: 1.0e-4, lr_factors: {head: 30}, weight_decay: 0.01, betas: [0.9, 0.98], clip_norm: 1.0}
schedule: {first_stage_share: 0.1, warmup_share: 0.1, decay: linear, mask_in_warmup: false}
averaging: {share: 0.1}
batch: {seconds: 10}
trainer: {max_steps: 120}
