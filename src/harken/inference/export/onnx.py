"""A CTC model as one ONNX graph and a transducer as three, from waveforms of any batch size and length."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harken.errors import HarkenError
from harken.inference.export.base import EXPORTS, Target, require_agreement, trial_clips
from harken.inference.export.onnx_graphs import (
    Graph,
    Run,
    prepare,
    quantize,
    quietly,
    require_exporter,
    require_same_classes,
    runner,
    write_graph,
)
from harken.inference.model_folder import SavedModel
from harken.models.ctc import CtcHead
from harken.models.transducer import TransducerModel
from harken.sequences import Padded

_AUDIO_AXES = {"audio": (0, 1)}


class _Ctc:
    example_file = "onnx_example.py"

    def __init__(self, model: Any) -> None:
        self.model, self.facts = model, dict[str, Any]()
        self.remark = "" if model.ctc_alone else " It holds the CTC branch, and not the decoder."

    def graphs(self, clips: Padded) -> dict[str, Graph]:
        def hear(audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
            frames = self.model.encoder.forward_padded(Padded(audio, lengths))
            return self.model.head(frames.data).log_softmax(-1), frames.lengths

        example = {"audio": clips.data, "lengths": clips.lengths}
        return {"model": Graph(hear, example, ("log_probs", "frame_lengths"), _AUDIO_AXES)}

    def original(self, clips: Padded) -> list[Tensor]:
        return self.model.ctc_log_probs(clips).rows()

    def exported(self, run: Run, clips: Padded) -> list[Tensor]:
        return Padded(*run("model", clips.data, clips.lengths)).rows()


class _Transducer:
    """It is checked on a text of its first and last pieces: each frame beside the prediction after those."""

    example_file = "onnx_transducer_example.py"

    def __init__(self, model: TransducerModel) -> None:
        self.model, self.text = model, [0, model.joiner.blank - 1]
        self.facts = model.spec.model_dump(include={"durations", "max_symbols_per_frame"})
        self.remark = " It holds the transducer, and not the CTC head." if model.head else ""

    def graphs(self, clips: Padded) -> dict[str, Graph]:
        encoder: Any = self.model.encoder
        predictor, joiner = self.model.predictor, self.model.joiner

        def hear(audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
            frames = encoder.forward_padded(Padded(audio, lengths))
            return joiner.frame_projection(frames.data), frames.lengths

        def predict(tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
            predictions, states = predictor.step(tokens, states)
            return joiner.prediction_projection(predictions), states

        def join(frames: Tensor, predictions: Tensor) -> tuple[Tensor]:
            classes, durations = joiner(frames, predictions)
            return (torch.cat([classes, durations], -1) if joiner.durations else classes,)

        audio = {"audio": clips.data, "lengths": clips.lengths}
        tokens = {"tokens": torch.tensor(self.text), "states": torch.stack([predictor.start()] * 2)}
        pairs = {name: torch.zeros(2, self.model.spec.joiner_dim) for name in ("frames", "predictions")}
        return {
            "encoder": Graph(hear, audio, ("frames", "frame_lengths"), _AUDIO_AXES),
            "predictor": Graph(predict, tokens, ("predictions", "new_states")),
            "joiner": Graph(join, pairs, ("log_probs",)),
        }

    def original(self, clips: Padded) -> list[Tensor]:
        joiner, text = self.model.joiner, Padded.from_rows([torch.tensor(self.text)])
        prediction = joiner.prediction_projection(self.model.predictor(text).data[:, -1])
        frames = map(joiner.frame_projection, self.model.encoder(clips).rows())
        return [torch.cat(joiner(row, prediction), -1) for row in frames]

    def exported(self, run: Run, clips: Padded) -> list[Tensor]:
        states = self.model.predictor.start()[None]
        for token in (self.model.joiner.blank, *self.text):
            prediction, states = run("predictor", torch.tensor([token]), states)
        frames = Padded(*run("encoder", clips.data, clips.lengths)).rows()
        return [run("joiner", row, prediction.expand_as(row))[0] for row in frames]


@torch.no_grad()
def to_onnx(saved: SavedModel, folder: Path, int8: bool = False) -> str:
    model, encoder = saved.model, saved.model.encoder
    if not (isinstance(model, TransducerModel) or isinstance(getattr(model, "head", None), CtcHead)):
        raise HarkenError(
            f"Only a transducer or a model with a CTC head can go to ONNX, and this is a "
            f"{saved.architecture.model.kind} model. Use it through `harken.load`. Whisper and a released "
            "speech LLM also go --to transformers, and Whisper --to ctranslate2 or whisper.cpp."
        )
    if not encoder.exports:
        raise HarkenError(
            "This encoder cannot go to ONNX. Harken's own can, and Parakeet, and wav2vec2, HuBERT, WavLM and "
            "MMS without a strided adapter. Try --to transformers."
        )
    require_exporter()
    clips = trial_clips(encoder)
    form = _Transducer(model) if isinstance(model, TransducerModel) else _Ctc(model)
    together, alone = Padded.from_rows(clips), Padded.from_rows(clips[1:2])
    expected = form.original(together)
    prepare(model)
    graphs = form.graphs(Padded.from_rows(clips[::2]))
    with quietly():
        for name, graph in graphs.items():
            write_graph(model, graph, folder / f"{name}.onnx")
        run = runner(folder)
        found = form.exported(run, together) + form.exported(run, alone)
        finding = require_agreement(found, expected + expected[1:2])
        if int8:
            del run  # It holds the files open.
            for name in graphs:
                quantize(folder / f"{name}.onnx")
            finding = require_same_classes(
                form.exported(runner(folder), together), expected, saved.tokenizer.vocab_size + 1
            )
    description = {
        "sample_rate": encoder.sample_rate,
        "frame_seconds": encoder.frame_seconds,
        **form.facts,
        "blank": saved.tokenizer.vocab_size,
        "pieces": saved.tokenizer.pieces,
    }
    (folder / "vocabulary.json").write_text(json.dumps(description, ensure_ascii=False), encoding="utf-8")
    shutil.copyfile(Path(__file__).with_name(form.example_file), folder / "example.py")
    return finding + form.remark


EXPORTS.add("onnx", Target(to_onnx, ("int8",)))
