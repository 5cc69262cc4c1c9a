"""The graphs that sherpa-onnx runs: one of three kinds of input, before one of two heads.

sherpa-onnx knows a fixed list of model types, and reads their inputs by position. Each graph here has the
inputs and the metadata of one of those types. It computes Kaldi's features itself, counts on frames of 40 ms,
and wants the blank to be class 0.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from harken.inference.export.onnx_graphs import (
    Graph,
    Run,
)
from harken.models.transducer import TransducerModel
from harken.sequences import Padded

_USUAL_LEVEL = 0.03  # Of speech, as a standard deviation.


class _Slot(NamedTuple):
    """A state that sherpa-onnx keeps for each stream, and starts as zeros. -1 is the axis of the streams."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def zeros(self, num_rows: int) -> Tensor:
        return torch.zeros([num_rows if size < 0 else size for size in self.shape], dtype=self.dtype)


class CtcGraphs:
    """Its `zipformer2_ctc` type. A frame that is given twice changes no text."""

    main, model_type = "model", "zipformer2_ctc"
    constructors = "from_zipformer_ctc", "from_zipformer2_ctc"

    def __init__(self, model: Any, repeats: int) -> None:
        self.model, self.repeats, self.method = model, repeats, "ctc"

    def output(self, frames: Tensor) -> Tensor:
        return torch.stack([self.original(frames)] * self.repeats, 2).flatten(1, 2)

    def other_graphs(self) -> dict[str, Graph]:
        return {}

    def state(self, size: int, window: int, shift: int) -> tuple[list[_Slot], dict[str, Any]]:
        """Those of a Zipformer of one layer. The first holds the whole state, and the last a count."""
        idle = [(1, -1, 1, 3), (1, -1, 1), (1, -1, 1), (-1, 4, 1), (-1, 4, 1), (-1, 128, 3, 19)]
        ones = dict.fromkeys(("value_head_dims", "num_heads", "num_encoder_layers", "left_context_len"), 1)
        metadata = ones | {"encoder_dims": 4, "cnn_module_kernels": 3, "query_head_dims": size}
        metadata |= {"T": window, "decode_chunk_len": shift}
        slots = [_Slot((1, -1, size)), *map(_Slot, idle), _Slot((-1,), torch.int64)]
        return slots, metadata | {"model_type": "zipformer2"}

    def original(self, frames: Tensor) -> Tensor:
        return _blank_first(self.model.head(frames).log_softmax(-1))

    def exported(self, run: Run, outputs: Tensor) -> Tensor:
        return outputs[:: self.repeats]


class TransducerGraphs:
    """Its own type, whose search takes a frame for each token, and whose decoder sees the last few tokens.

    A frame may be followed by spare ones. Their last channel is 1, and makes the joiner choose the blank.
    """

    main, model_type = "encoder", "conformer"
    constructors = "from_transducer", "from_transducer"

    def __init__(self, model: TransducerModel, repeats: int) -> None:
        self.model, self.repeats, self.method = model, repeats, "transducer"
        self.text = [0, model.joiner.blank - 1]  # It is checked after its first and last pieces.

    def output(self, frames: Tensor) -> Tensor:
        projected = self.model.joiner.frame_projection(frames)
        marked = [functional.pad(projected, (0, 1), value=min(copy, 1)) for copy in range(self.repeats)]
        return torch.stack(marked, 2).flatten(1, 2)

    def other_graphs(self) -> dict[str, Graph]:
        predictor, joiner, spec = self.model.predictor, self.model.joiner, self.model.spec
        only_blank = functional.pad(torch.full((joiner.blank,), -1e4), (1, 0))

        def predict(context: Tensor) -> tuple[Tensor]:
            tokens = torch.where(context > 0, context - 1, joiner.blank)  # A text starts with -1 or 0.
            predictions, _ = predictor.step(tokens[:, -1], torch.cat([tokens[:, :1], tokens[:, :-1]], 1))
            return (joiner.prediction_projection(predictions),)

        def join(frames: Tensor, predictions: Tensor) -> tuple[Tensor]:
            logits = joiner.output((frames[:, :-1] + predictions).relu())[:, : joiner.blank + 1]
            return (torch.where(frames[:, -1:] > 0, only_blank, _blank_first(logits)),)

        context = {"y": torch.zeros(2, spec.predictor.context, dtype=torch.int64)}
        pair = {
            "encoder_out": torch.zeros(2, spec.joiner_dim + 1),
            "decoder_out": torch.zeros(2, spec.joiner_dim),
        }
        metadata = {"vocab_size": joiner.blank + 1, "context_size": spec.predictor.context}
        return {
            "decoder": Graph(predict, context, ("decoder_out",), metadata=metadata),
            "joiner": Graph(join, pair, ("logit",)),
        }

    def state(self, size: int, window: int, shift: int) -> tuple[list[_Slot], dict[str, Any]]:
        """Those of an LSTM of one layer. The first holds the whole state, and the last a count."""
        metadata = {"num_encoder_layers": 1, "d_model": size, "rnn_hidden_size": 1, "model_type": "lstm"}
        return [_Slot((1, -1, size)), _Slot((1, -1, 1))], metadata | {"T": window, "decode_chunk_len": shift}

    def original(self, frames: Tensor) -> Tensor:
        joiner, text = self.model.joiner, Padded.from_rows([torch.tensor(self.text)])
        prediction = joiner.prediction_projection(self.model.predictor(text).data[:, -1])
        return _blank_first(joiner(joiner.frame_projection(frames), prediction)[0])

    def exported(self, run: Run, outputs: Tensor) -> Tensor:
        size, frames = self.model.spec.predictor.context, outputs[:: self.repeats]
        (prediction,) = run(
            "decoder", torch.tensor([[-1] * size + [token + 1 for token in self.text]])[:, -size:]
        )
        return run("joiner", frames, prediction.expand(len(frames), -1))[0].log_softmax(-1)


HeadGraphs = CtcGraphs | TransducerGraphs


class WholeClipInput:
    """From a batch of sherpa-onnx's features."""

    recognizer = "OfflineRecognizer"

    def __init__(self, encoder: Any, head: HeadGraphs) -> None:
        self.encoder, self.head, self.constructor = encoder, head, head.constructors[0]
        self.options = {"sample_rate": encoder.sample_rate, "feature_dim": encoder.spec.features.dim}

    def graph(self, clips: Padded) -> Graph:
        def hear(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
            frames = self.encoder.after_raw_features(Padded(features, lengths))
            return self.head.output(frames.data), frames.lengths * self.head.repeats

        raw, metadata = self.encoder.features.raw(clips), {"model_type": self.head.model_type}
        return Graph(
            hear, {"x": raw.data, "x_lens": raw.lengths}, ("out", "out_lens"), {"x": (0, 1)}, metadata
        )

    def original(self, clips: Padded) -> list[Tensor]:
        return self.encoder(clips).rows()

    def exported(self, run: Run, clips: Padded) -> list[Tensor]:
        raw = self.encoder.features.raw(clips)
        return Padded(*run(self.head.main, raw.data, raw.lengths)).rows()


class ChunkInput:
    """From a chunk of those features and a state, for a batch of streams."""

    recognizer = "OnlineRecognizer"

    def __init__(self, encoder: Any, head: HeadGraphs, size: int) -> None:
        self.encoder, self.head, self.size, self.constructor = encoder, head, size, head.constructors[1]
        self.options = {"sample_rate": encoder.sample_rate, "feature_dim": encoder.spec.features.dim}
        factor, self.shapes = encoder.subsampler.factor, encoder.state_shapes()
        self.sizes = [math.prod(shape) for shapes in self.shapes for shape in shapes]
        self.window, self.shift = (size + 1) * factor - 1, size * factor
        self.slots, self.metadata = head.state(max(1, sum(self.sizes)), self.window, self.shift)

    def graph(self, clips: Padded) -> Graph:
        def hear(features: Tensor, flat: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
            *idle, seen = rest
            rows, parts = features.shape[0], iter(flat[0, :, : sum(self.sizes)].split(self.sizes, 1))
            states = [[next(parts).reshape(rows, *shape) for shape in shapes] for shapes in self.shapes]
            normalized = self.encoder.features.statistics.scale(features)
            frames, states, count = self.encoder.advance(normalized, states, seen.flatten().long())
            kept = [part.flatten(1) for state in states for part in state]
            flat = torch.cat(kept, 1)[None] if sum(self.sizes) else flat.clone()
            return self.head.output(frames), flat, *map(torch.clone, idle), count.to(seen.dtype).view_as(seen)

        states = {f"state_{number}": slot.zeros(2) for number, slot in enumerate(self.slots)}
        axes = {name: (slot.shape.index(-1),) for name, slot in zip(states, self.slots, strict=True)}
        example = {"x": torch.zeros(2, self.window, self.options["feature_dim"])} | states
        return Graph(hear, example, ("out", *(f"new_{name}" for name in states)), axes, self.metadata)

    def original(self, clips: Padded) -> list[Tensor]:
        """Of the chunks that every clip has."""
        return list(self.encoder.in_chunks(clips, self.size).data[:, : self._count(clips) * self.size])

    def exported(self, run: Run, clips: Padded) -> list[Tensor]:
        raw, states = self.encoder.features.raw(clips).data, [slot.zeros(len(clips)) for slot in self.slots]
        outputs = []
        for number in range(self._count(clips)):
            output, *states = run(self.head.main, raw[:, number * self.shift :][:, : self.window], *states)
            outputs.append(output)
        return list(torch.cat(outputs, 1))

    def _count(self, clips: Padded) -> int:
        return (
            int(self.encoder.features.output_lengths(clips.lengths).min()) - self.window
        ) // self.shift + 1


class WaveformInput:
    """Its `omnilingual` type, for a CTC model with other features. It gives one clip, at unit variance."""

    recognizer, constructor = "OfflineRecognizer", "from_omnilingual_asr_ctc"

    def __init__(self, encoder: Any, head: HeadGraphs) -> None:
        self.encoder, self.head, self.options = encoder, head, dict[str, Any]()

    def graph(self, clips: Padded) -> Graph:
        def hear(audio: Tensor) -> tuple[Tensor]:
            lengths = torch.full((1,), audio.shape[1], dtype=torch.int64)
            frames = self.encoder.forward_padded(Padded(_USUAL_LEVEL * audio, lengths))
            # sherpa-onnx reads every frame, so those beyond the clip's own become blanks.
            log_probs, valid = (
                self.head.output(frames.data),
                torch.stack([frames.mask] * self.head.repeats, 2),
            )
            only_blank = functional.pad(torch.full((log_probs.shape[2] - 1,), -1e4), (1, 0))
            return (torch.where(valid.flatten(1)[..., None], log_probs, only_blank),)

        return Graph(hear, {"x": clips.data[:1]}, ("logits",), {"x": (1,)}, {"model_type": "omnilingual-asr"})

    def original(self, clips: Padded) -> list[Tensor]:
        return self.encoder(Padded.from_rows([as_heard(clip) for clip in clips.rows()])).rows()

    def exported(self, run: Run, clips: Padded) -> list[Tensor]:
        lengths = (self.encoder.output_lengths(clips.lengths) * self.head.repeats).tolist()
        rows = [run("model", _standard(clip)[None])[0][0] for clip in clips.rows()]
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]


def as_heard(clip: Tensor) -> Tensor:
    """What the encoder gets behind a `WaveformInput`."""
    return _USUAL_LEVEL * _standard(clip)


def _blank_first(scores: Tensor) -> Tensor:
    return torch.cat([scores[..., -1:], scores[..., :-1]], -1)


def _standard(clip: Tensor) -> Tensor:
    return functional.layer_norm(clip, clip.shape)
