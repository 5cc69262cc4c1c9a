# The encoder of the model that `model.source` names.
kind: pretrained
