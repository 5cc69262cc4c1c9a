# @package _global_
model:
  kind: speech_llm

# LoRA stands here, and not above, so that a run with `init_from` keeps the shape of its model.
sizes:
  tiny: &smaller
    encoder: {source: Qwen/Qwen3-ASR-0.6B-hf}
    model: {source: Qwen/Qwen3-ASR-0.6B-hf, lora: {rank: 16}}
  small: *smaller
  medium: &larger
    encoder: {source: Qwen/Qwen3-ASR-1.7B-hf}
    model: {source: Qwen/Qwen3-ASR-1.7B-hf, lora: {rank: 16}}
  large: *larger
