"""A CTC model or a transducer for sherpa-onnx, for whole clips or for streaming.

sherpa-onnx knows a fixed list of model types, and reads their inputs by position. Each graph here has the
inputs and the metadata of one of those types. It computes Kaldi's features itself, counts on frames of 40 ms,
and wants the blank to be class 0.
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import soundfile
import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor
from torch.nn import functional

from harken.encoders.native import NativeEncoder
from harken.errors import HarkenError
from harken.extras import require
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
from harken.inference.live import chunk_frames
from harken.inference.model_folder import SavedModel
from harken.inference.recognizer import Recognizer
from harken.models.ctc import CtcHead
from harken.models.transducer import TransducerModel
from harken.nn.features import FeaturesSpec
from harken.sequences import Padded

_FACTOR = 4  # The subsampling that sherpa-onnx assumes, for its timestamps and its pauses.
_USUAL_LEVEL = 0.03  # Of speech, as a standard deviation.
_MOST_CHANGED_SHARE = 0.1  # Of the characters. Rounding decides where a model has two equal choices.
_KALDI = FeaturesSpec(kind="fbank")


class _Slot(NamedTuple):
    """A state that sherpa-onnx keeps for each stream, and starts as zeros. -1 is the axis of the streams."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def zeros(self, num_rows: int) -> Tensor:
        return torch.zeros([num_rows if size < 0 else size for size in self.shape], dtype=self.dtype)


class _Ctc:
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


class _Transducer:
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


_Head = _Ctc | _Transducer


class _WholeClips:
    """From a batch of sherpa-onnx's features."""

    recognizer = "OfflineRecognizer"

    def __init__(self, encoder: Any, head: _Head) -> None:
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


class _Chunks:
    """From a chunk of those features and a state, for a batch of streams."""

    recognizer = "OnlineRecognizer"

    def __init__(self, encoder: Any, head: _Head, size: int) -> None:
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


class _Waveform:
    """Its `omnilingual` type, for a CTC model with other features. It gives one clip, at unit variance."""

    recognizer, constructor = "OfflineRecognizer", "from_omnilingual_asr_ctc"

    def __init__(self, encoder: Any, head: _Head) -> None:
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
        return self.encoder(
            Padded.from_rows([_USUAL_LEVEL * _standard(clip) for clip in clips.rows()])
        ).rows()

    def exported(self, run: Run, clips: Padded) -> list[Tensor]:
        lengths = (self.encoder.output_lengths(clips.lengths) * self.head.repeats).tolist()
        rows = [run("model", _standard(clip)[None])[0][0] for clip in clips.rows()]
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]


@torch.no_grad()
def to_sherpa_onnx(saved: SavedModel, folder: Path, int8: bool = False, chunk_ms: float | None = None) -> str:
    model, encoder = saved.model, saved.model.encoder
    size = None if chunk_ms is None else chunk_frames(encoder, chunk_ms)
    head, form, remark = _choose(model, size)
    tokens = _tokens(saved.tokenizer.pieces)
    require_exporter()
    require("sherpa_onnx", "onnx")
    least = 0 if size is None else round((2 * size + 1) * encoder.frame_seconds * encoder.sample_rate)
    clips = [clip.repeat(least // len(clip) + 1) for clip in trial_clips(encoder)]
    together, chunk_ms = Padded.from_rows(clips), size and round(1000 * size * encoder.frame_seconds, 3)
    expected, texts = (
        list(map(head.original, form.original(together))),
        _texts(saved, head, form, clips, chunk_ms),
    )
    prepare(model, whole=size is None)
    graphs = {head.main: form.graph(Padded.from_rows(clips[::2]))} | head.other_graphs()

    def exported() -> list[Tensor]:
        run = runner(folder)
        return [head.exported(run, row) for row in form.exported(run, together)]

    description = {
        "class": form.recognizer,
        "constructor": form.constructor,
        "files": {name: f"{name}.onnx" for name in graphs} | {"tokens": "tokens.txt"},
        "options": form.options,
        "frame_seconds": encoder.frame_seconds,
        "chunk_ms": chunk_ms,
    }
    (folder / "sherpa.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
    (folder / "tokens.txt").write_text(tokens, encoding="utf-8", newline="\n")
    shutil.copyfile(Path(__file__).with_name("sherpa_onnx_example.py"), folder / "example.py")
    with quietly():
        for name, graph in graphs.items():
            write_graph(model, graph, folder / f"{name}.onnx")
        finding = require_agreement(exported(), expected)
        finding += _require_same_text(_run_example(folder, clips, encoder.sample_rate), texts)
        if int8:
            for name in graphs:
                quantize(folder / f"{name}.onnx")
            finding = require_same_classes(exported(), expected, saved.tokenizer.vocab_size + 1)
            _run_example(folder, clips, encoder.sample_rate)
    return finding + remark


def _choose(model: Any, size: int | None) -> tuple[_Head, "_WholeClips | _Chunks | _Waveform", str]:
    """The most of the model that sherpa-onnx can run, and what the user should know of that."""
    encoder, is_transducer = model.encoder, isinstance(model, TransducerModel)
    has_head = isinstance(getattr(model, "head", None), CtcHead)
    if not ((is_transducer or has_head) and encoder.exports and not encoder.feature_dim):
        raise HarkenError(
            "Only a transducer or a model with a CTC head can go to sherpa-onnx, if it hears audio, and if "
            "its encoder can go to ONNX. Use this one through `harken.load`, or try --to transformers."
        )
    features = encoder.spec.features if isinstance(encoder, NativeEncoder) else None
    is_kaldi = all(
        getattr(features, key, None) == getattr(_KALDI, key)
        for key in ("kind", "window_seconds", "hop_seconds")
    )
    remedy = "Train with encoder.features.kind=fbank and its default window and hop"
    if not is_kaldi and (
        size or encoder.sample_rate != 16000 or (features and features.normalization == "global")
    ):
        raise HarkenError(f"sherpa-onnx computes Kaldi's features, and this model has others. {remedy}.")
    faults = [] if is_kaldi else ["it computes other features"]
    if is_transducer and model.spec.predictor.kind != "stateless":
        faults.append("its predictors are stateless")
    if is_transducer and len(model.spec.durations) > 1:
        faults.append("its search has no durations")
    repeats = encoder.subsampler.factor // _FACTOR if is_kaldi else round(encoder.frame_seconds / 0.02)
    head: _Head = _Ctc(model, max(1, repeats))
    remark = "" if model.ctc_alone else " It holds the CTC head alone."
    if is_transducer and faults:
        why = (
            f"sherpa-onnx cannot run this transducer: {', and '.join(faults)}. It can run one with a "
            "stateless predictor that is trained with encoder.streaming=true, or with "
            "encoder.features.kind=fbank model.durations=[1]."
        )
        if not has_head:
            raise HarkenError(f"{why} Or use --to onnx.")
        remark += f" {why}"
    elif is_transducer:
        head, remark = _Transducer(model, max(1, repeats)), ""
        if not model.spec.is_monotonic:
            remark = " sherpa-onnx writes at most one token for each frame, so score it there."
    if not is_kaldi:
        return (
            head,
            _Waveform(encoder, head),
            f"{remark} sherpa-onnx evens out each clip's level, so score it there.",
        )
    return head, _Chunks(encoder, head, size) if size else _WholeClips(encoder, head), remark


def _tokens(pieces: Sequence[str]) -> str:
    """sherpa-onnx splits a line at spaces, and reads a leading U+2581 as one."""
    if odd := [piece for piece in pieces if " " in piece[1:] or piece.startswith("\u2581")]:
        raise HarkenError(
            f"sherpa-onnx's tokens.txt has no way to spell the token {odd[0]!r}. Use --to onnx."
        )
    names = ["<blk>", *(piece.replace(" ", "\u2581") for piece in pieces)]
    return "".join(f"{name} {number}\n" for number, name in enumerate(names))


def _texts(
    saved: SavedModel, head: _Head, form: object, clips: list[Tensor], chunk_ms: float | None
) -> list[str] | None:
    """Harken's, with the search that sherpa-onnx has. None if it has no such search."""
    if isinstance(head, _Transducer) and not head.model.spec.is_monotonic:
        return None
    if isinstance(form, _Waveform):
        clips = [_USUAL_LEVEL * _standard(clip) for clip in clips]
    rate, recognizer = saved.model.encoder.sample_rate, Recognizer(saved.model, saved.tokenizer)
    recognizer = recognizer.with_options(
        method=head.method, beam=1, nbest=1, lm=None, hotwords=(), chunk_ms=chunk_ms
    )
    if not chunk_ms:
        found = saved.model.decode(Padded.from_rows(clips), recognizer.search)
        return [saved.tokenizer.decode(hypothesis.tokens) for hypothesis in found]
    streams = [recognizer.listen(rate, pause_seconds=1e6) for _ in clips]
    return [live.feed(clip) and live.finish().text for live, clip in zip(streams, clips, strict=True)]


def _run_example(folder: Path, clips: list[Tensor], rate: int) -> list[str]:
    """In a process of its own, because sherpa-onnx exits when it dislikes a model."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{number}.wav") for number in range(len(clips))]
        for file, clip in zip(files, clips, strict=True):
            soundfile.write(file, clip.numpy(), rate, "FLOAT")
        command = [sys.executable, "-X", "utf8", folder / "example.py", *files]
        process = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", check=False
        )
    if process.returncode or len(texts := process.stdout.split("\n")[:-1]) != len(clips):
        raise HarkenError(
            f"sherpa-onnx cannot run the export, so nothing was written: {process.stderr.strip()[-500:]}\n"
            "Try the library versions in constraints.txt."
        )
    return texts


def _require_same_text(found: list[str], expected: list[str] | None) -> str:
    if expected is None:
        return " sherpa-onnx runs it."
    # sherpa-onnx takes out the spaces beside some marks and scripts.
    ours, theirs = ("".join("".join(texts).split()) for texts in (expected, found))
    if Levenshtein.distance(ours, theirs) > 2 + _MOST_CHANGED_SHARE * len(ours):
        raise HarkenError(
            f"sherpa-onnx hears {found} where Harken hears {expected}, so nothing was written. "
            "Try the library versions in constraints.txt."
        )
    same = sum(one == other for one, other in zip(found, expected, strict=True))
    return f" sherpa-onnx gives Harken's greedy text for {same} of them."


def _blank_first(scores: Tensor) -> Tensor:
    return torch.cat([scores[..., -1:], scores[..., :-1]], -1)


def _standard(clip: Tensor) -> Tensor:
    return functional.layer_norm(clip, clip.shape)


EXPORTS.add("sherpa-onnx", Target(to_sherpa_onnx, ("int8", "chunk_ms")))
