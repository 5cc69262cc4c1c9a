"""Joins a corpus's clips into one recording, with known gaps, and holds its transcript against theirs.

python scripts/bench_long_audio.py MODEL CORPUS              # WER and word times
python scripts/bench_long_audio.py MODEL CORPUS --no-gaps    # 40 clips from all over it, joined and not
python scripts/bench_long_audio.py MODEL CORPUS --memory     # peak memory for 12 minutes and for 2 hours

--long-pauses makes every tenth gap last 3 to 20 s. --against OTHER holds the word times against those that
another model gives each clip alone, or every Nth with --every N.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein

import harken
from harken.data.loading.clips import Clips, InputFormat
from harken.data.reading import ReadOptions
from harken.data.sets import read_test_set
from harken.text.normalizers import Normalizer

RATE = 16000
TOLERANCE_SECONDS = 0.1
AGREEMENT_SECONDS = 0.2
LONG_PAUSE_SECONDS = 3


def join(clips: Clips, path: Path, seconds: float | None = None, long_pauses: bool = False) -> np.ndarray:
    """Write every clip once, or go round until there are `seconds`. Returns each clip's start and end."""
    rows, random, spans = range(len(clips.corpus)), np.random.default_rng(0), []
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for row in itertools.cycle(rows) if seconds else rows:
            start = file.frames / RATE
            if seconds and start >= seconds:
                break
            file.write(clips.read(row))
            spans.append((start, file.frames / RATE))
            gap = (LONG_PAUSE_SECONDS, 20) if long_pauses and row % 10 == 9 else (0.3, 1.0)
            file.write(random.normal(0, 1e-4, round(RATE * random.uniform(*gap))))
    return np.array(spans)


def transcribe(model: str, path: Path) -> tuple[list[dict], float]:
    """The words, and the command's peak memory in MB."""
    out = path.with_suffix(".json")
    process = subprocess.Popen(
        [sys.executable, "-m", "harken", "transcribe", model, path, "--timestamps", "--out", out]
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("harken transcribe failed.")
    return json.loads(out.read_text())["words"], usage.ru_maxrss / 1024


def report(words: list[dict], texts: list[str], spans: np.ndarray) -> None:
    """A word's own clip is that of the reference word that it is matched with."""
    normalize = Normalizer()
    words = [word for word in words if len(normalize(word["word"]).split()) == 1]
    owners = [row for row, text in enumerate(texts) for _ in normalize(text).split()]
    result = jiwer.process_words(
        normalize(" ".join(texts)), " ".join(normalize(word["word"]) for word in words)
    )
    inside = [
        spans[owners[at], 0] - TOLERANCE_SECONDS <= word["start"]
        and word["end"] <= spans[owners[at], 1] + TOLERANCE_SECONDS
        for chunk in result.alignments[0]
        if chunk.type in ("equal", "substitute")
        for at, word in enumerate(words[chunk.hyp_start_idx : chunk.hyp_end_idx], chunk.ref_start_idx)
    ]
    print(
        f"{spans[-1, 1] / 60:.1f} min: WER {100 * result.wer:.2f}; {np.mean(inside):.1%} of {len(inside):,} "
        f"matched words lie in their own clip, give or take {TOLERANCE_SECONDS} s"
    )


def report_pauses(words: list[dict], spans: np.ndarray) -> None:
    pauses = [(a, b) for a, b in zip(spans[:, 1], spans[1:, 0], strict=False) if b - a >= LONG_PAUSE_SECONDS]
    middles = [(word["start"] + word["end"]) / 2 for word in words]
    inside = sum(start < middle < end for middle in middles for start, end in pauses)
    print(f"{inside} words fall in the {len(pauses)} long pauses", flush=True)


def compare_times(words: list[dict], other: str, clips: Clips, spans: np.ndarray, every: int) -> None:
    """Over the words that both models get right."""
    normalize, rows, errors = Normalizer(), range(0, len(spans), every), []
    results = harken.load(other).transcribe(map(clips.read, rows), sample_rate=RATE, timestamps=True)

    def right(row: int, timed: list[tuple[str, float, float]]) -> dict[int, np.ndarray]:
        """The times of the reference's words, by their place in it."""
        reference, heard = normalize(clips.corpus[row].text).split(), [normalize(word) for word, *_ in timed]
        blocks = Levenshtein.editops(reference, heard).as_matching_blocks()
        return {own.a + n: np.array(timed[own.b + n][1:]) for own in blocks for n in range(own.size)}

    for row, result in zip(rows, results, strict=True):
        start, end = spans[row]
        near = [word for word in words if start - 1 < word["start"] < end + 1]
        ours = right(row, [(word["word"], word["start"] - start, word["end"] - start) for word in near])
        theirs = right(row, [(word.word, word.start, word.end) for word in result.words])
        errors += [ours[place] - theirs[place] for place in ours.keys() & theirs.keys()]
    close = np.abs(errors).round(3) <= AGREEMENT_SECONDS
    print(
        f"Of {len(close):,} words that both get right, {close[:, 0].mean():.1%} start, "
        f"{close[:, 1].mean():.1%} end and {close.all(1).mean():.1%} do both within {AGREEMENT_SECONDS} s"
    )


def compare_without_gaps(model: str, clips: Clips) -> None:
    rows = range(0, len(clips.corpus), max(1, len(clips.corpus) // 40))[:40]
    audio, normalize = [clips.read(row) for row in rows], Normalizer()
    reference, recognizer = normalize(" ".join(clips.corpus[row].text for row in rows)), harken.load(model)
    for name, given in ((f"{len(audio)} clips", audio), ("joined", np.concatenate(audio))):
        text = " ".join(found.text for found in recognizer.transcribe(given, sample_rate=RATE))
        print(f"{name}: WER {100 * jiwer.wer(reference, normalize(text)):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--no-gaps", action="store_true")
    parser.add_argument("--long-pauses", action="store_true")
    parser.add_argument("--normalizer", help="also give the WER with this one, such as whisper_english")
    parser.add_argument("--against", metavar="OTHER")
    parser.add_argument("--every", type=int, default=1, metavar="N")
    arguments = parser.parse_args()
    clips = Clips(read_test_set(arguments.corpus, ReadOptions()), InputFormat(RATE))
    if arguments.no_gaps:
        compare_without_gaps(arguments.model, clips)
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "joined.wav")
        if not arguments.memory:
            spans, texts = join(clips, path, long_pauses=arguments.long_pauses), list(clips.corpus.texts())
            report(words := transcribe(arguments.model, path)[0], texts, spans)
            if arguments.normalizer:
                normalize = Normalizer(name=arguments.normalizer)
                heard = normalize(" ".join(word["word"] for word in words))
                rate = jiwer.wer(" ".join(map(normalize, texts)), heard)
                print(f"With {arguments.normalizer}: WER {100 * rate:.2f}")
            if arguments.long_pauses:
                report_pauses(words, spans)
            if arguments.against:
                compare_times(words, arguments.against, clips, spans, arguments.every)
            return
        for minutes in (12, 120):
            join(clips, path, 60 * minutes)
            print(f"{minutes} min: {transcribe(arguments.model, path)[1]:.0f} MB at peak", flush=True)


if __name__ == "__main__":
    main()
