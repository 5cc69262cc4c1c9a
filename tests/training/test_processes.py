"""Any number of processes, however they are started, make the same run as one."""

import json
import math
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch
from launching import HARKEN, assert_same_training, curve, finish, free_port, start, wait_for_checkpoint
from small import REPOSITORY, demo_rows, family_arguments, read_jsonl, write_jsonl

import harken
from harken.cli.main import main

EVERY_STEP = "checkpoint.every_steps=1", "checkpoint.keep=20"
LONGER = "ctc", "slam", "slam with lora"  # To be interrupted, or to use the frame cache.
CASES = {
    "ctc": ["ctc_conformer"],
    "fewer clips than ranks": ["ctc_lstm", "batch.seconds=2"],
    "ctc_attention": ["ctc_attention", "model.decoder.dropout=0", "model.search.beam=2"],
    "tdt": ["transducer", "model.loss=pruned", "model.predictor.dropout=0"],
    "rnnt": [
        *("transducer", "model.durations=[]", "model.loss=exact", "model.ctc_weight=0"),
        *("model.predictor.kind=lstm", "model.predictor.dropout=0"),
    ],
    "slam": ["slam_asr", "schedule.first_stage_share=0.25"],
    "slam with lora": [
        *(
            "slam_asr",
            "schedule.first_stage_share=0",
            "model.llm.lora.rank=2",
            "model.llm.checkpointing=true",
        ),
        "optimizer.clip_norm=0.1",
    ],
    "parakeet": ["finetune_transducer", "encoder.top_layers=1", "encoder.lora.rank=2", "model.dropout=0"],
    "whisper": ["finetune_whisper"],
}


# Starting a process takes longer than these runs do, so one pair of processes makes them all.
IN_TURN = """
import json, sys
from harken.cli.main import main

for arguments in json.loads(sys.argv[1]):
    assert main(["train", *arguments]) == 0
"""
PAIRS = [
    *((case, "ddp") for case in ("fewer clips than ranks", "ctc_attention", "tdt", "slam")),
    *((case, "fsdp") for case in ("ctc_attention", "rnnt", "slam", "whisper", "parakeet")),
]
"""The cases "ctc" and "slam with lora" run on two ranks in the tests that interrupt them."""


@pytest.fixture(scope="module")
def alone(hub, tmp_path_factory):
    """Trains a case in this process. Gives its run folder, and arguments for the same with accumulation."""

    @cache
    def run(case):
        folder, (recipe, *settings) = tmp_path_factory.mktemp("case"), CASES[case]
        write_jsonl(folder / "test.jsonl", demo_rows(1 if case == "fewer clips than ranks" else 3, "test"))
        settings.append(f"trainer.max_steps={20 if case in LONGER else 8}")
        arguments = family_arguments(recipe, hub, folder, *settings, *EVERY_STEP)
        assert main(["train", *arguments]) == 0
        return folder / "run", [*arguments, "batch.device_seconds=3"]

    return run


@pytest.fixture(scope="module")
def on_two_nodes(alone, tmp_path_factory):
    """The folder of each pair's run under torchrun, and of one that moved there from a single process."""
    folder = tmp_path_factory.mktemp("nodes")
    runs = {pair: folder / "-".join(pair) for pair in PAIRS} | {("slam with lora", "fsdp2"): folder / "moved"}
    rewind(shutil.copytree(alone("slam with lora")[0], folder / "moved"), 5)
    commands = [
        [*alone(case)[1], f"trainer.strategy={way}", f"run_dir={run}"] for (case, way), run in runs.items()
    ]
    (folder / "in_turn.py").write_text(IN_TURN)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    with ThreadPoolExecutor() as pool:
        nodes = [
            start([*torchrun, f"--node-rank={rank}", folder / "in_turn.py", json.dumps(commands)])
            for rank in (0, 1)
        ]
        first, second = pool.map(finish, nodes)
    assert (first.count("Test WER"), second.count("Test WER")) == (len(runs), 0)
    assert "UserWarning" not in first
    return runs


def rewind(run, step):
    (run / "results.json").unlink()
    for path in (run / "checkpoints").iterdir():
        if int(path.stem[5:]) > step:
            path.unlink()


@pytest.mark.parametrize(("case", "strategy"), PAIRS)
def test_two_nodes_train_as_one_process_does_and_score_each_row_once(alone, on_two_nodes, case, strategy):
    run, reference = on_two_nodes[case, strategy], alone(case)[0]
    assert_same_training(run, reference)
    scored, expected = (read_jsonl(folder / "hypotheses/test-test.jsonl") for folder in (run, reference))
    assert scored == expected
    # Not biases: a key's has no effect, so its gradient is rounding noise, which AdamW follows.
    models = [harken.load(folder).model for folder in (run, reference)]
    matrices = ({name: w for name, w in model.named_parameters() if w.ndim > 1} for model in models)
    torch.testing.assert_close(*matrices, atol=2e-3, rtol=0)


def test_a_run_moves_to_fsdp_and_back(alone, on_two_nodes, harken_cli):
    (reference, arguments), run = alone("slam with lora"), on_two_nodes["slam with lora", "fsdp2"]
    rewind(run, 14)
    assert "from step 14" in harken_cli("train", *arguments, f"run_dir={run}").err
    assert "from step 5" in (run / "train.log").read_text()
    assert_same_training(run, reference)


def test_ranks_that_harken_starts_share_a_cache_and_save_when_every_process_is_told_to_stop(
    alone, harken_cli, tmp_path
):
    """SLURM and systemd signal each process by its number, so a group of its own does not hide a worker."""
    reference, arguments = alone("ctc")
    arguments = [*arguments, "data.num_workers=1", f"run_dir={tmp_path}"]
    first = start([sys.executable, REPOSITORY / "train.py", *arguments, "trainer.devices=2"])
    wait_for_checkpoint(first, tmp_path, 2)
    ranks_and_workers = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
    files = [set(memory_files(process.pid)) for process in ranks_and_workers]
    for process in reversed(ranks_and_workers):
        process.terminate()
    output = finish(first, 128 + signal.SIGTERM)
    assert len(files) == 4
    assert len(set.intersection(*files)) == 2  # The cache's index, and its clips.
    assert output.count("on 2 x cpu") == output.count("saved at step") == 1
    assert "Warning" not in output
    assert "Traceback" not in output
    assert "Resuming from step" in harken_cli("train", *arguments).err
    assert_same_training(tmp_path, reference)


def memory_files(pid):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:harken" in str(link.readlink()):
                yield link.stat().st_ino


def test_slurm_tasks_requeue_on_a_signal_and_one_process_resumes(alone, harken_cli, tmp_path):
    (reference, arguments), run = alone("ctc"), tmp_path / "run"
    arguments = [*arguments, f"run_dir={run}"]
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/asked"\n')
    (tmp_path / "scontrol").chmod(0o755)
    job = {
        "SLURM_JOB_ID": 77,
        "SLURM_NNODES": 1,
        "SLURM_NODEID": 0,
        "SLURM_NTASKS": 2,
        "SLURM_STEP_NUM_TASKS": 2,
    }
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    tasks = [start([*HARKEN, *arguments], SLURM_PROCID=rank, SLURM_LOCALID=rank, **job) for rank in (0, 1)]
    wait_for_checkpoint(tasks[0], run, 2)
    tasks[1].send_signal(signal.SIGUSR1)
    assert "on 2 x cpu" in finish(tasks[0], 128 + signal.SIGUSR1)
    finish(tasks[1])
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
    assert "Resuming from step" in harken_cli("train", *arguments).err
    assert_same_training(run, reference)


FAULTY = """
import os, signal
from contextlib import nullcontext
from unittest.mock import patch
from harken.data.loading.steps import StepLoader
from harken.audio.reading import AudioError
from harken.training.module import SpeechModule

step = SpeechModule.training_step

def unreadable(row, speed, source):
    raise AudioError("missing_audio", "It is gone.")

def faulty(self, share, index):
    if self.global_rank == 1 and self.steps_done == 2:
        share.batches[0].inputs.data[0, 500] = float("nan")
    if self.global_rank == 1 and self.steps_done == 9:
        os.kill(os.getpid(), signal.SIGKILL)
    step(self, share, index)

def load(self, index, plain=StepLoader.__getitem__):
    with patch.object(self.clips, "read", unreadable) if (self.rank, index) == (1, 5) else nullcontext():
        return plain(self, index)

SpeechModule.training_step, StepLoader.__getitem__ = faulty, load
"""


def test_faults_on_one_rank_are_passed_by_both_and_a_dead_rank_ends_the_job(harken_cli, hub, tmp_path):
    """With LayerDrop and a head-only start, so that the ranks also differ in which weights they use."""
    (tmp_path / "faulty.py").write_text(FAULTY)
    settings = (
        "encoder.layerdrop=0.5",
        "schedule.first_stage_steps=1",
        "trainer.max_steps=10",
        "data.max_lost_share=0.5",
    )
    arguments, run = family_arguments("finetune_ctc", hub, tmp_path, *EVERY_STEP, *settings), tmp_path / "run"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    process = start([*HARKEN, *arguments, "trainer.devices=2", "plugins=[faulty]"], PYTHONPATH=path)
    output = finish(process, None)
    assert process.returncode != 0
    assert "Another process of this run has died" in output or "terminated with code -9" in output
    assert "Traceback" not in output
    assert output.count("is skipped") == output.count("Step 3 is skipped") == 1
    assert {row["reason"] for row in read_jsonl(run / "left_out.jsonl")} == {"missing_audio"}
    assert "The utterances of step 3: " in (run / "train.log").read_text()
    assert "from step 9" in harken_cli("train", *arguments).err
    assert json.loads((run / "results.json").read_text())["skipped_steps"] == 1
    assert all(map(math.isfinite, curve(run, "loss")[3:]))
