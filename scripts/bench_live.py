"""Measures what docs/live.md and docs/export.md say of models that stream. Times are processor time.

python scripts/bench_live.py step [KEY=VALUE ...]           # a training step, beside the whole-clip model's
python scripts/bench_live.py stream MODEL DATA --minutes 60 # the clips joined into one live stream
python scripts/bench_live.py sherpa MODEL DATA              # each export for sherpa-onnx, beside Harken
"""

import argparse
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import jiwer
import numpy as np
import psutil
import torch

import harken
from harken.batch import Batch
from harken.config.auto import CorpusFacts
from harken.config.composition import compose_recipe
from harken.data.loading.clips import Clips, InputFormat
from harken.data.reading import ReadOptions
from harken.data.sets import read_test_set
from harken.inference.export import export
from harken.sequences import Padded
from harken.text.normalizers import Normalizer
from harken.text.tokenizers import CharacterTokenizer
from harken.training.optim.optimizers import build_optimizer
from harken.training.process import keep_freed_memory

RATE = 16000
FEED_SAMPLES = RATE // 10


def step(arguments: argparse.Namespace) -> None:
    """The two models take turns, on 30 s of audio."""
    clips = Padded.from_rows([0.05 * torch.randn(RATE * 5 - 500 * row) for row in range(6)])
    batch = Batch(list("abcdef"), clips, Padded.from_rows([torch.arange(20)] * 6), range(0, 12, 2))

    def timed_step(streaming: bool) -> Callable[[], float]:
        settings = ["recipe=ctc_conformer", f"encoder.streaming={streaming}", *arguments.overrides]
        experiment = compose_recipe(settings).resolve(CorpusFacts())
        model = experiment.architecture.build(CharacterTokenizer(map(chr, range(0x100, 0x140))))
        model.encoder.calibrate(clips.rows())
        optimizer = build_optimizer(experiment.optimizer, model)

        def run() -> float:
            started = time.process_time()
            model(batch).sum.backward()
            optimizer.step()
            optimizer.zero_grad()
            return time.process_time() - started

        return run

    keep_freed_memory()
    whole, streaming = timed_step(False), timed_step(True)
    shares = [whole() / streaming() for _ in range(arguments.rounds + 2)][2:]
    print(
        "Share of the whole-clip model's speed: {1:.2f} ({0:.2f} to {2:.2f})".format(
            *statistics.quantiles(shares)
        )
    )


def read(data: Path) -> tuple[list[np.ndarray], list[str]]:
    corpus = read_test_set(data, ReadOptions())
    return list(map(Clips(corpus, InputFormat(RATE)).read, range(len(corpus)))), list(corpus.texts())


def wer(references: list[str], texts: list[str]) -> float:
    normalize = Normalizer(name="default")
    return 100 * jiwer.wer(list(map(normalize, references)), list(map(normalize, texts)))


def stream(arguments: argparse.Namespace) -> None:
    """Digital silence lies between the clips. Each line is for a sixth of the stream."""
    live, (clips, texts) = (
        harken.load(arguments.model, "cpu").listen(RATE, arguments.chunk_ms),
        read(arguments.data),
    )
    rows, said, gap = (
        cycle(zip(clips, texts, strict=True)),
        [],
        np.zeros(round(arguments.gap * RATE), np.float32),
    )
    for _ in range(6):
        started, seconds = time.process_time(), 0.0
        while seconds < 10 * arguments.minutes:
            clip, text = next(rows)
            for start in range(0, len(audio := np.concatenate([clip, gap])), FEED_SAMPLES):
                live.feed(audio[start : start + FEED_SAMPLES])
            seconds += len(audio) / RATE
            said.append(text)
        share, memory = (time.process_time() - started) / seconds, psutil.Process().memory_info().rss
        print(f"{share:.2%} of a core, {memory / 1e6:.1f} MB", flush=True)
    heard = live.finish()
    print(
        f"WER {wer([' '.join(said)], [heard.text]):.2f}; {len(heard.segments)} utterances, {len(said)} clips"
    )


def sherpa(arguments: argparse.Namespace) -> None:
    clips, references = read(arguments.data)
    for chunk_ms in (None, arguments.chunk_ms):
        recognizer = harken.load(arguments.model, "cpu", chunk_ms=chunk_ms)
        own = [result.text for result in recognizer.transcribe(clips, sample_rate=RATE)]
        print(f"{f'{chunk_ms:g} ms' if chunk_ms else 'Whole clips'}, Harken: WER {wer(references, own):.2f}")
        for int8 in (False, True):
            with tempfile.TemporaryDirectory() as scratch:
                export(
                    arguments.model, out := Path(scratch, "out"), "sherpa-onnx", int8=int8, chunk_ms=chunk_ms
                )
                size = sum(file.stat().st_size for file in out.glob("*.onnx*"))
                example = runpy.run_path(str(out / "example.py"))["Recognizer"]()
            started = time.process_time()
            texts = [example.transcribe(clip, RATE) for clip in clips]
            share = (time.process_time() - started) / sum(map(len, clips)) * RATE
            same = sum(one == other for one, other in zip(texts, own, strict=True))
            print(
                f"  {'int8' if int8 else 'fp32'}: WER {wer(references, texts):.2f}, the same text for {same} "
                f"of {len(own)}, {size / 1e6:.2f} MB, {share:.2%} of a core",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for run in (step, stream, sherpa):
        add = (command := commands.add_parser(run.__name__)).add_argument
        command.set_defaults(run=run)
        if run is step:
            add("overrides", nargs="*", metavar="KEY=VALUE")
            add("--rounds", type=int, default=40)
            continue
        add("model")
        add("data", type=Path)
        add("--chunk-ms", type=float, default=320)
        if run is stream:
            add("--minutes", type=float, default=60)
            add("--gap", type=float, default=1.5, help="seconds between clips")
    torch.set_num_threads(1)
    given = parser.parse_args()
    given.run(given)
