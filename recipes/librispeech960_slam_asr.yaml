# SLAM-ASR on 960 hours of LibriSpeech: WavLM-large and Vicuna-7B, both frozen.
defaults:
  - override /data: librispeech960
  - override /encoder: pretrained
  - override /model: slam
  - override /optimizer: adamw
  - override /tokenizer: null

baseline:
  target: 2.28
  tolerance: 0.3
  test_set: test-clean
  source: "X-LANCE/SLAM-LLM's examples/asr_librispeech: 2.28 on test-clean and 4.78 on test-other."
  parameters: 18884608
  departures:
    - A step has 98 s of audio, which is 8 utterances of the mean length.
    - The run ends at step 100,000, where the rate reaches zero. Three whole epochs would be about 105,000.
    - The 4,096 parameters beyond the source's 18,880,512 are a blank for the CTC stage, which this recipe leaves off.
    - The prompt asks for a transcript in other words.
    - WavLM is the copy in transformers' format. The two pretrained parts are not pinned to a commit.

size: large
pretrained_lr_factor: null
data: {normalizer: default}
augment: {speeds: [1.0]}
encoder: {kind: pretrained, source: microsoft/wavlm-large, frozen: true, spec_augment: null}
model:
  kind: slam
  llm: {source: lmsys/vicuna-7b-v1.5}
  projector: {kind: stack, factor: 5, hidden_dim: 2048}
  match_embedding_scale: false
  ctc_weight: 0
  prompt: {template: "{audio}USER: Write down what is said.\n ASSISTANT:", chat: false}
optimizer: {kind: adamw, lr: 1.0e-4, weight_decay: 0, betas: [0.9, 0.999], clip_norm: null}
schedule: {first_stage_share: 0, warmup_steps: 1000, decay: linear}
averaging: {share: 0}
validation: {search: {beam: 4}}
batch: {seconds: 98}
trainer: {max_steps: 100000}
