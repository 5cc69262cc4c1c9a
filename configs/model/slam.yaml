# @package _global_
model:
  kind: slam

sizes:
  tiny: {model: {llm: {source: HuggingFaceTB/SmolLM2-135M-Instruct}}}
  small: {model: {llm: {source: Qwen/Qwen3-0.6B}}}
  medium: {model: {llm: {source: Qwen/Qwen3-1.7B}}}
  large: {model: {llm: {source: Qwen/Qwen3-8B}}}
