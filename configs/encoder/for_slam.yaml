# @package _global_
defaults:
  - whisper
  - _self_

# It takes Whisper's place for English. It has a CTC head, so the LLM needs little data.
english_encoder: nvidia/parakeet-ctc-0.6b
