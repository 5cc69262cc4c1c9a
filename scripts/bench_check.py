"""Measure `harken check`: decoding speed on real speech, and time and memory against the number of rows.

    HARKEN_CORPORA=FOLDER python scripts/bench_check.py [--hours 10] [--rows 10000 100000 1000000] [--json]

FOLDER holds `LibriSpeech/`, with FLAC files anywhere below it. The generated corpora go to a temporary folder
and take about 1.2 GB. They have just been written, so the figures are for a warm page cache.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import wave
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

RATE = 16_000
CLIP_SAMPLES = 160
"""The row benchmark uses 10 ms clips, so that it measures the cost of a row and not of decoding."""
MAX_FILES = 100_000
"""Up to this many rows, each has a file of its own. Beyond it, rows are segments of that many files."""

# Each check runs in a new process, as a relaunch does. The clock starts after the imports.
TIMED_CHECK = """
import contextlib, io, json, resource, sys, time
import harken.cli.check
from harken.cli.main import main

start = time.perf_counter()
with contextlib.redirect_stdout(io.StringIO()) as out:
    status = main(["check", "--json", *sys.argv[1:]])
seconds = time.perf_counter() - start
if status:
    sys.exit(f"The check failed: {out.getvalue()[:500]}")
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(json.dumps({"seconds": seconds, "peak_mb": peak, "audio": json.loads(out.getvalue())["seconds"]}))
"""


def timed_check(manifest: Path, *flags: str) -> dict[str, float]:
    environment = os.environ | {"HARKEN_CACHE": str(manifest.parent / "cache")}
    command = [sys.executable, "-c", TIMED_CHECK, str(manifest), *flags]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def write_manifest(folder: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path = folder / "manifest.jsonl"
    with path.open("w") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def speech_rows(folder: Path, originals: list[Path], hours: float) -> Iterator[dict[str, Any]]:
    """Copies of real files. Every copy is decoded: the audit does not know that they are alike."""
    remaining = hours * 3600
    clips = itertools.cycle([(path, soundfile.info(path).duration) for path in originals])
    for index, (original, seconds) in enumerate(clips):
        if remaining <= 0:
            return
        shutil.copyfile(original, folder / f"{index}.flac")
        remaining -= seconds
        yield {"audio_filepath": f"{index}.flac", "text": "word " * round(3 * seconds), "duration": seconds}


def tiny_rows(folder: Path, count: int) -> Iterator[dict[str, Any]]:
    generator = np.random.default_rng(0)
    per_file = -(-count // MAX_FILES)
    for index in range(count):
        file, part = divmod(index, per_file)
        path = folder / str(file // 1000) / f"{file}.wav"
        if not part:
            path.parent.mkdir(exist_ok=True)
            samples = generator.integers(-8000, 8000, per_file * CLIP_SAMPLES, np.int16)
            with wave.open(str(path), "wb") as clip:  # soundfile syncs each file.
                clip.setparams((1, 2, RATE, len(samples), "NONE", ""))
                clip.writeframes(samples.tobytes())
        yield {
            "id": f"utterance-{index}",
            "audio_filepath": str(path.relative_to(folder)),
            "offset": part * CLIP_SAMPLES / RATE,
            "duration": CLIP_SAMPLES / RATE,
            "speaker": f"speaker-{index // 100}",
            "text": f"this is sentence number {index}, about as long as a short one in a read corpus",
        }


def bench_speech(originals: list[Path], hours: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        manifest = write_manifest(Path(name), speech_rows(Path(name), originals, hours))
        full, quick = timed_check(manifest), timed_check(manifest, "--quick")
    return {
        "hours": full["audio"] / 3600,
        "full_seconds": full["seconds"],
        "times_real_time": full["audio"] / full["seconds"],
        "quick_seconds": quick["seconds"],
    }


def bench_rows(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        manifest = write_manifest(Path(name), tiny_rows(Path(name), count))
        first, cached = timed_check(manifest), timed_check(manifest)
    return {
        "rows": count,
        "first_seconds": first["seconds"],
        "first_peak_mb": first["peak_mb"],
        "cached_seconds": cached["seconds"],
        "cached_peak_mb": cached["peak_mb"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hours", type=float, default=10.0, help="of FLAC; 0 skips that benchmark")
    parser.add_argument("--rows", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--json", action="store_true", help="print a JSON object for each measurement")
    arguments = parser.parse_args()

    def show(figures: dict[str, float]) -> None:
        rounded = {name: round(value, 2) for name, value in figures.items()}
        text = "  ".join(f"{name}={value:,}" for name, value in rounded.items())
        print(json.dumps(rounded) if arguments.json else text, flush=True)

    if arguments.hours:
        originals = sorted(Path(os.environ.get("HARKEN_CORPORA", "."), "LibriSpeech").rglob("*.flac"))
        if not originals:
            parser.error("HARKEN_CORPORA must name a folder with FLAC files below LibriSpeech/.")
        show(bench_speech(originals, arguments.hours))
    for count in arguments.rows:
        show(bench_rows(count))


if __name__ == "__main__":
    main()
