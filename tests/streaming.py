"""Small random models that stream, and write varied text."""

import torch
from small import babble, small_encoder

from harken.inference.model_folder import SavedModel
from harken.inference.recognizer import Recognizer
from harken.models import Architecture
from harken.sequences import Padded
from harken.text.tokenizers import CharacterTokenizer

FBANK = {"kind": "fbank", "normalization": "global"}
TRANSDUCER = {"kind": "transducer", "predictor": {"dim": 16}, "joiner_dim": 16, "durations": [1]}


def streaming_encoder(kind="conformer", features=FBANK, **settings):
    settings = {"streaming": True, "features": features, "chunks": {"left_seconds": 0.2}} | settings
    encoder = small_encoder(kind, **settings)
    if not encoder.feature_dim:
        encoder.calibrate([torch.from_numpy(babble(1))])
    return encoder


def saved_model(model=None, encoder=None):
    encoder = encoder or streaming_encoder(num_layers=1)
    architecture = Architecture(encoder=encoder.spec, model=model or {"kind": "ctc"})
    built = architecture.build(tokenizer := CharacterTokenizer(" abc"))
    built.encoder.load_state_dict(encoder.state_dict())
    if joiner := getattr(built, "joiner", None):
        weight, projection = joiner.output.weight.data, joiner.frame_projection
        joiner.output.weight.data = 6 * (weight - weight.mean(1, keepdim=True))
        projection.weight.data *= 4
        # Otherwise what all frames have in common chooses one token for them all.
        frames = built.eval().encoder(Padded.from_rows([torch.from_numpy(babble(1))])).rows()[0]
        projection.bias.data -= projection(frames).mean(0).data
        joiner.prediction_projection.weight.data *= 4
        built.cap.fit(1000)
    return SavedModel(architecture, tokenizer, built.eval())


def recognizer_of(model=None, encoder=None):
    saved = saved_model(model, encoder)
    return Recognizer(saved.model, saved.tokenizer)
