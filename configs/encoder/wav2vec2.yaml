# @package _global_
encoder:
  kind: pretrained

# The first two know English and have a CTC head. The others have heard over a hundred languages.
sizes:
  tiny: {encoder: {source: facebook/wav2vec2-base-960h}}
  small: {encoder: {source: facebook/wav2vec2-large-960h-lv60-self}}
  medium: {encoder: {source: facebook/wav2vec2-xls-r-300m}}
  large: {encoder: {source: facebook/w2v-bert-2.0}}
