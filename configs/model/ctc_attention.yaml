# @package _global_
model:
  kind: ctc_attention

sizes:
  tiny: {model: {decoder: {num_layers: 2}}}
  small: {model: {decoder: {num_layers: 4}}}
  medium: {model: {decoder: {num_layers: 6, expansion: 8}}}
  large: {model: {decoder: {num_layers: 6, num_heads: 8}}}
