"""Holds an exported Whisper's words against Harken's, in faster-whisper and in whisper.cpp.

python scripts/bench_whisper_runtimes.py MODEL CORPUS CTRANSLATE2_FOLDER WHISPER_CPP_FOLDER [--clips N]

The runtimes search greedily, and otherwise as they do by default, which is with timestamps. They get the
clips one by one, and then joined into a recording.
"""

import argparse
import tempfile
from itertools import pairwise
from pathlib import Path

import faster_whisper
import jiwer
import numpy as np
import soundfile
import torch
from bench_long_audio import RATE, join
from pywhispercpp.model import Model

import harken
from harken.data.loading.clips import Clips, InputFormat
from harken.data.reading import ReadOptions
from harken.data.sets import read_test_set
from harken.inference.transcription import Segment
from harken.text.normalizers import Normalizer

TOLERANCE_SECONDS = 0.5


def wer(references: list[str], texts: list[str]) -> float:
    normalize = Normalizer()
    return 100 * jiwer.wer(list(map(normalize, references)), list(map(normalize, texts)))


def text_of(segments: list[Segment]) -> str:
    return " ".join(segment.text for segment in segments)


def describe_times(segments: list[Segment], spans: np.ndarray) -> str:
    """`spans` are where the clips lie in the recording."""
    times = np.array([(segment.start, segment.end) for segment in segments])
    ordered = (times[:, 0] < times[:, 1]).all() and all(a[1] <= b[0] + 1e-6 for a, b in pairwise(times))
    # A segment may start or end anywhere in a gap.
    gaps = np.r_[0, spans.flatten(), np.inf].reshape(-1, 2) + np.array([-1, 1]) * TOLERANCE_SECONDS
    in_gap = ((gaps[:, 0] <= times[..., None]) & (times[..., None] <= gaps[:, 1])).any(-1)
    return (
        f"{len(segments)} segments, {'in' if ordered else 'out of'} order, with {in_gap.mean():.0%} of their "
        f"times within {TOLERANCE_SECONDS} s of a gap between clips"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    for name in ("corpus", "ctranslate2", "whisper_cpp"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--clips", type=int, default=40, metavar="N", help="taken from all over the corpus")
    parser.add_argument("--language", default="en")
    arguments, threads = parser.parse_args(), torch.get_num_threads()
    corpus, language = read_test_set(arguments.corpus, ReadOptions()), arguments.language
    corpus = corpus.select(np.unique(np.linspace(0, len(corpus) - 1, arguments.clips).astype(int)))
    clips, references = Clips(corpus, InputFormat(RATE)), list(corpus.texts())
    with tempfile.TemporaryDirectory() as scratch:
        spans = join(clips, path := Path(scratch, "joined.wav"))
        audio = [*map(clips.read, range(len(corpus))), soundfile.read(path, dtype="float32")[0]]
    results = harken.load(arguments.model).transcribe(audio, sample_rate=RATE, language=language)
    *apart, joined = (result.text for result in results)
    print(f"Harken: WER {wer(references, apart):.2f}, joined {wer([' '.join(references)], [joined]):.2f}")

    faster = faster_whisper.WhisperModel(str(arguments.ctranslate2), device="cpu", cpu_threads=threads)
    cpp = Model(
        str(arguments.whisper_cpp / "ggml-model.bin"),
        redirect_whispercpp_logs_to=None,
        n_threads=threads,
        language=language,
        print_progress=False,
    )
    runtimes = {
        "faster-whisper": lambda clip: [
            Segment(it.text, it.start, it.end) for it in faster.transcribe(clip, language, beam_size=1)[0]
        ],
        "whisper.cpp": lambda clip: [
            Segment(it.text, it.t0 / 100, it.t1 / 100) for it in cpp.transcribe(clip)
        ],
    }
    for name, transcribe in runtimes.items():
        *found, whole = map(transcribe, audio)
        texts, text = list(map(text_of, found)), text_of(whole)
        print(
            f"{name}: WER {wer(references, texts):.2f}, joined {wer([' '.join(references)], [text]):.2f}. "
            f"{wer(apart, texts):.2f}% of {len(' '.join(apart).split())} words differ from Harken's, joined "
            f"{wer([joined], [text]):.2f}%. The recording has {describe_times(whole, spans)}.",
            flush=True,
        )


if __name__ == "__main__":
    main()
