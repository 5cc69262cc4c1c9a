# A model from transformers, or the encoder of a saved Harken model. `encoder=NAME` sets the source.
kind: pretrained
source: ???
