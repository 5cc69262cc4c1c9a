"""Real training runs, with the loader, the callbacks and the run folder."""

import csv
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from bench_plan import durations
from gpu.random_models import random_model
from gpu.timing import WARM_UP, admit_paths, now
from gpu.work import Done, Work
from lightning.pytorch.callbacks import LambdaCallback
from small import demo_rows, write_jsonl

import harken


def short(work: Work, recipe: str, *settings: str) -> None:
    """A whole run, too short to be compiled. `@NAME` is a model of full size with random weights."""
    given = [
        f"{key}={random_model(work, value[1:]) if value.startswith('@') else value}"
        for key, value in (setting.split("=", 1) for setting in settings)
    ]
    _train(work, recipe, [*_settings(work, recipe), f"trainer.max_steps={_num_steps(work)}", *given])


def start_of_long(work: Work, *settings: str) -> None:
    """The first steps of a run that is long enough for every fast path."""
    given = [*_settings(work, "ctc_conformer"), "trainer.max_steps=100000", *settings]
    _train(work, "ctc_conformer", given, stop_after=_num_steps(work))


def beside_bare_step(work: Work) -> None:
    """The `small` Conformer's shortest compiled run, and then its step on batches that are already loaded."""
    length = work.steps or (4 if work.small else 2000)
    settings = [*_settings(work, "ctc_conformer", "small"), f"trainer.max_steps={length}"]
    rate = _train(work, "ctc_conformer", settings)
    module, _ = harken.build("ctc_conformer", overrides=[*settings, "batch.device_seconds=1000000"])
    admit_paths(work, module)
    steps = [module.prepared.loader[step] for step in range(WARM_UP + _num_steps(work))]
    steps = [step.pin_memory() if work.device == "cuda" else step for step in steps]

    def script() -> Iterator[Any]:
        yield from steps[:WARM_UP]
        before = now(work)
        yield from steps[WARM_UP:]
        bare = sum(step.seconds for step in steps[WARM_UP:]) / (now(work) - before)
        work.report(bare_audio_s_per_s=bare, share_of_bare_step=rate / bare)

    work.drive(module, script())


def _num_steps(work: Work) -> int:
    return work.steps or (4 if work.small else 40)


def _settings(work: Work, recipe: str, size: str = "large") -> list[str]:
    dev = write_jsonl(work.scratch / "dev.jsonl", demo_rows(4, "dev"))
    settings = [f"data.train={work.corpus or _joined_demo(work)}", f"data.dev={dev}"]
    settings += [f"trainer.accelerator={work.device}", "trainer.devices=1", "trainer.log_every_steps=2"]
    native = recipe.startswith(("ctc_", "transducer"))
    if work.small:
        return [*settings, "batch.seconds=15", *(["encoder.num_layers=1"] if native else [])]
    if not native:
        return [*settings, "batch.seconds=200"]
    return [*settings, f"size={size}", *(["batch.seconds=1200"] if size == "large" else [])]


def _train(work: Work, recipe: str, settings: Sequence[str], stop_after: int | None = None) -> float:
    """Returns the rate, which is the median over the second half of the steps."""

    def stop(trainer: Any, *_: Any) -> None:
        if trainer.global_step == stop_after:
            raise Done

    started, callback = time.perf_counter(), LambdaCallback(on_train_batch_start=stop)
    with tempfile.TemporaryDirectory(dir=work.scratch) as folder:
        with suppress(Done):
            harken.train(recipe, run_dir=folder, overrides=settings, callbacks=[callback])
        rows = list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))
    rows = [row for row in rows if row["loss"]]
    medians = {
        key: statistics.median(float(row[key]) for row in rows[len(rows) // 2 :])
        for key in ("audio_s_per_s", "data_wait_share", "loss")
    }
    skipped = sum(int(row["skipped_steps"]) for row in rows)
    work.report(seconds=time.perf_counter() - started, skipped_steps=skipped, **medians)
    if work.device == "cuda":
        work.report(peak_memory_gb=torch.cuda.max_memory_allocated() / 1e9)
    return medians["audio_s_per_s"]


def _joined_demo(work: Work) -> Path:
    """Two hours of FLAC: the demo's clips, joined to about LibriSpeech's durations."""
    manifest, random = work.scratch / "joined/train.jsonl", np.random.default_rng(0)
    if not manifest.exists():
        manifest.parent.mkdir(exist_ok=True)
        clips = [(soundfile.read(row["audio_filepath"])[0], row["text"]) for row in demo_rows(60)]
        rows = []
        for index, seconds in enumerate(durations("LibriSpeech-like", 8 if work.small else 600)):
            chosen = []
            while sum(len(samples) for samples, _ in chosen) < 16000 * (seconds - 1):
                chosen.append(clips[random.integers(len(clips))])
            samples, texts = zip(*chosen, strict=True)
            soundfile.write(manifest.with_name(f"{index}.flac"), np.concatenate(samples), 16000)
            rows.append({"audio_filepath": f"{index}.flac", "text": " ".join(texts)})
        write_jsonl(manifest, rows)
    return manifest
