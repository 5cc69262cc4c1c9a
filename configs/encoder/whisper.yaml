# @package _global_
encoder:
  kind: pretrained

sizes:
  tiny: {encoder: {source: openai/whisper-tiny}}
  small: {encoder: {source: openai/whisper-small}}
  medium: {encoder: {source: openai/whisper-large-v3-turbo}}
  large: {encoder: {source: openai/whisper-large-v3}}
