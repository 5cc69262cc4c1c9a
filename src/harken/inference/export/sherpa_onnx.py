"""A CTC model or a transducer for sherpa-onnx, for whole clips or for streaming, checked by running it."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import soundfile
import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from harken.encoders.native import NativeEncoder
from harken.errors import HarkenError
from harken.extras import require
from harken.inference.export.base import EXPORTS, Target, require_agreement, trial_clips
from harken.inference.export.onnx_graphs import (
    prepare,
    quantize,
    quietly,
    require_exporter,
    require_same_classes,
    runner,
    write_graph,
)
from harken.inference.export.sherpa_onnx_graphs import (
    ChunkInput,
    CtcGraphs,
    HeadGraphs,
    TransducerGraphs,
    WaveformInput,
    WholeClipInput,
    as_heard,
)
from harken.inference.live import chunk_frames
from harken.inference.model_folder import SavedModel
from harken.inference.recognizer import Recognizer
from harken.models.ctc import CtcHead
from harken.models.transducer import TransducerModel
from harken.nn.features import FeaturesSpec
from harken.sequences import Padded

_FACTOR = 4  # The subsampling that sherpa-onnx assumes, for its timestamps and its pauses.
_MOST_CHANGED_SHARE = 0.1  # Of the characters. Rounding decides where a model has two equal choices.
_KALDI = FeaturesSpec(kind="fbank")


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
    if isinstance(head, TransducerGraphs):
        (folder / "bpe.vocab").write_text(_scores(saved.tokenizer.pieces), encoding="utf-8", newline="\n")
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


def _choose(
    model: Any, size: int | None
) -> tuple[HeadGraphs, WholeClipInput | ChunkInput | WaveformInput, str]:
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
    head: HeadGraphs = CtcGraphs(model, max(1, repeats))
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
        head, remark = TransducerGraphs(model, max(1, repeats)), ""
        if not model.spec.is_monotonic:
            remark = " sherpa-onnx writes at most one token for each frame, so score it there."
    if not is_kaldi:
        return (
            head,
            WaveformInput(encoder, head),
            f"{remark} sherpa-onnx evens out each clip's level, so score it there.",
        )
    return head, ChunkInput(encoder, head, size) if size else WholeClipInput(encoder, head), remark


def _tokens(pieces: Sequence[str]) -> str:
    """sherpa-onnx splits a line at spaces, and reads a leading U+2581 as one."""
    if odd := [piece for piece in pieces if " " in piece[1:] or piece.startswith("\u2581")]:
        raise HarkenError(
            f"sherpa-onnx's tokens.txt has no way to spell the token {odd[0]!r}. Use --to onnx."
        )
    names = ["<blk>", *(piece.replace(" ", "\u2581") for piece in pieces)]
    return "".join(f"{name} {number}\n" for number, name in enumerate(names))


def _scores(pieces: Sequence[str]) -> str:
    """By these sherpa-onnx spells a hot word: in the fewest pieces, and then in the earliest."""
    names = (piece.replace(" ", "\u2581") for piece in pieces)
    return "".join(f"{name}\t{-1 - rank / len(pieces) / 100:.6f}\n" for rank, name in enumerate(names))


def _texts(
    saved: SavedModel, head: HeadGraphs, form: object, clips: list[Tensor], chunk_ms: float | None
) -> list[str] | None:
    """Harken's, with the search that sherpa-onnx has. None if it has no such search."""
    if isinstance(head, TransducerGraphs) and not head.model.spec.is_monotonic:
        return None
    if isinstance(form, WaveformInput):
        clips = [as_heard(clip) for clip in clips]
    rate, recognizer = saved.model.encoder.sample_rate, Recognizer(saved.model, saved.tokenizer)
    recognizer = recognizer.with_options(
        method=head.method, beam=1, nbest=1, lm=None, hotwords=(), chunk_ms=chunk_ms
    )
    if not chunk_ms:
        found = saved.model.decode(Padded.from_rows(clips), recognizer.search)
        return [saved.tokenizer.decode(hypothesis.tokens) for hypothesis in found]
    streams = [recognizer.listen(rate, pause_seconds=1e6) for _ in clips]
    for live, clip in zip(streams, clips, strict=True):
        live.feed(clip)
    return [live.finish().text for live in streams]


def _run_example(folder: Path, clips: list[Tensor], rate: int) -> list[str]:
    """In a process of its own, because sherpa-onnx exits when it dislikes a model."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{number}.wav") for number in range(len(clips))]
        for file, clip in zip(files, clips, strict=True):
            soundfile.write(file, clip.numpy(), rate, "FLOAT")
        command = [sys.executable, "-X", "utf8", str(folder / "example.py"), *map(str, files)]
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


EXPORTS.add("sherpa-onnx", Target(to_sherpa_onnx, ("int8", "chunk_ms")))
