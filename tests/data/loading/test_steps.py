import multiprocessing
import os
import subprocess
import threading
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import soundfile
import torch
from small import demo_rows, write_jsonl

from harken.data.loading import workers
from harken.data.loading.augmentation import AugmentSpec
from harken.data.loading.cache import ClipCache
from harken.data.loading.clips import Clips, InputFormat
from harken.data.loading.plan import Plan
from harken.data.loading.steps import StepLoader
from harken.data.reading import ReadOptions
from harken.data.sets import read_test_set
from harken.signals import STOP_SIGNALS
from harken.text.tokenizers import TokenizerSpec

NUM_ROWS, SPEEDS = 8, (0.9, 1.1)


@pytest.fixture
def corpus(tmp_path):
    rows = demo_rows(NUM_ROWS)
    for index, row in enumerate(rows):
        soundfile.write(tmp_path / f"{index}.wav", *soundfile.read(row["audio_filepath"]))
    copies = [row | {"audio_filepath": str(tmp_path / f"{index}.wav")} for index, row in enumerate(rows)]
    return read_test_set(write_jsonl(tmp_path / "few.jsonl", copies), ReadOptions())


def make_loader(corpus, cache_bytes, **augment):
    plan = Plan([corpus.seconds], corpus.seconds.sum() / 2, seed=1, speeds=SPEEDS)
    clips = Clips(corpus, InputFormat(16000), ClipCache(cache_bytes), SPEEDS)
    encode = Mock(side_effect=lambda text: list(text.encode()))
    return StepLoader(plan, clips, encode, AugmentSpec(**augment).build(16000), device_seconds=5)


def load_epochs(loader, count):
    return [loader[step] for step in range(count * loader.plan.steps_per_epoch)]


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize(("cache_bytes", "encodings"), [(0, 3 * NUM_ROWS), (1e9, NUM_ROWS)])
def test_threads_and_caches_change_no_batch(corpus, tmp_path, monkeypatch, cache_bytes, encodings, noisy):
    noise = tmp_path if noisy else None
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = [
        batch for share in load_epochs(make_loader(corpus, 0, noise=noise), 3) for batch in share.batches
    ]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    loader = make_loader(corpus, cache_bytes, noise=noise)
    batches = [batch for share in load_epochs(loader, 3) for batch in share.batches]
    texts = {utterance.id: utterance.text for utterance in corpus}
    for batch, plain in zip(batches, expected, strict=True):
        assert (batch.ids, batch.seeds, batch.keys) == (plain.ids, plain.seeds, plain.keys)
        assert torch.equal(batch.inputs.data, plain.inputs.data)
        assert [bytes(row.tolist()).decode() for row in batch.targets.rows()] == [*map(texts.get, batch.ids)]
    assert loader.encode.call_count == encodings


@pytest.mark.parametrize("sounds", [[], ["noise"], ["reverb"], ["noise", "reverb"]])
def test_the_device_augments_as_the_host_does(corpus, tmp_path, sounds):
    settings = dict.fromkeys(sounds, tmp_path) | {"reverb_probability": 0.6}
    plan = Plan([corpus.seconds], corpus.seconds.sum(), seed=1, speeds=(0.85, 1, 1.1))
    host, device = (
        replace(make_loader(corpus, 1e9, on_device=on_device, **settings), plan=plan, device_seconds=100)
        for on_device in (False, True)
    )
    for step in range(3):
        (expected,), (waiting,) = host[step].batches, device[step].batches
        assert not torch.equal(waiting.inputs.lengths, expected.inputs.lengths)
        batch = waiting.to("cpu").to("cpu")
        assert torch.equal(batch.inputs.lengths, expected.inputs.lengths)
        torch.testing.assert_close(batch.inputs.data, expected.inputs.data, atol=3e-6, rtol=0)


@pytest.fixture(params=["fork", "spawn"])
def start_method(request):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def test_a_worker_fills_the_shared_cache_and_heeds_only_its_parents_sigterm(corpus, tmp_path, start_method):
    loader = replace(
        make_loader(corpus, 1e9, noise=tmp_path), encode=TokenizerSpec().train(corpus.texts()).encode
    )
    others = set(multiprocessing.active_children())
    steps = workers.start_workers(loader, 0, 1, pin=False)
    (worker,) = set(multiprocessing.active_children()) - others
    loaded = []
    for _ in range(2):  # While it starts, and while it works.
        subprocess.run(
            ["sh", "-c", "".join(f"kill -{number:d} {worker.pid};" for number in STOP_SIGNALS)], check=True
        )
        loaded += [next(steps) for _ in range(4)]
    assert all(map(loader.clips.is_decoded, range(NUM_ROWS)))
    for step, share in enumerate(loaded):
        for batch, expected in zip(share.batches, loader[step].batches, strict=True):
            assert torch.equal(batch.inputs.data, expected.inputs.data)
            assert torch.equal(batch.targets.data, expected.targets.data)
            assert not batch.inputs.data.is_shared()  # That would be in /dev/shm.
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.parametrize(
    ("cores", "slurm", "expected"),
    [
        (16, {}, 3),
        (2, {}, 1),
        (128, {}, 8),
        (8, {"CPUS_PER_TASK": 8, "NTASKS": 8, "NNODES": 2}, 7),  # srun binds each task to its cores.
        (6, {"CPUS_ON_NODE": 24, "NTASKS": 4}, 5),  # --cpus-per-gpu=6
        (8, {"CPUS_ON_NODE": 128, "CPUS_PER_TASK": 8, "NTASKS": 4}, 7),  # --exclusive
        (16, {"CPUS_ON_NODE": 16, "CPUS_PER_TASK": 16, "NTASKS": 1}, 3),  # One task starts all four ranks.
    ],
)
def test_each_of_four_gpus_gets_workers_for_its_share_of_the_cores(monkeypatch, cores, slurm, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": str(value) for name, value in slurm.items()})
    assert workers.count_workers("auto", "cuda", 4) == expected


def test_a_file_that_vanishes_on_another_thread_is_named_and_costs_only_its_row(corpus, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    gone = corpus[3]
    Path(gone.source.path).unlink()
    shares = load_epochs(make_loader(corpus, 1e9), 1)
    assert [problem.id for share in shares for problem in share.unreadable] == [gone.id]
    kept = [name for share in shares for batch in share.batches for name in batch.ids]
    assert sorted(kept) == sorted(utterance.id for utterance in corpus if utterance.id != gone.id)


def test_commands_run_on_the_main_thread_where_ctrl_c_can_stop_them(tmp_path, monkeypatch):
    rows = demo_rows(NUM_ROWS)
    (tmp_path / "wav.scp").write_text(
        "".join(f"u{n} cat {row['audio_filepath']} |\n" for n, row in enumerate(rows))
    )
    (tmp_path / "text").write_text("".join(f"u{n} {row['text']}\n" for n, row in enumerate(rows)))
    corpus, threads, start = read_test_set(tmp_path, ReadOptions(allow_commands=True)), [], subprocess.Popen

    def noting_thread(*args, **options):
        threads.append(threading.current_thread())
        return start(*args, **options)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(subprocess, "Popen", noting_thread)
    load_epochs(make_loader(corpus, 0), 1)
    assert threads == [threading.main_thread()] * NUM_ROWS


def test_a_batch_has_each_rows_prompt(tmp_path):
    rows = [
        row | {"id": f"u{at}", "prompt": f"after u{at}" * (at % 2)} for at, row in enumerate(demo_rows(4))
    ]
    corpus = read_test_set(write_jsonl(tmp_path / "prompted.jsonl", rows), ReadOptions())
    batches = [batch.to("cpu") for step in load_epochs(make_loader(corpus, 0), 1) for batch in step.batches]
    prompts = {id: prompt for batch in batches for id, prompt in zip(batch.ids, batch.prompts, strict=True)}
    assert prompts == {"u0": None, "u1": "after u1", "u2": None, "u3": "after u3"}
