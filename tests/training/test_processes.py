"""Real processes on this machine."""

import csv
import json
import subprocess
import sys

import pytest
from small import REPOSITORY, demo_rows, run_arguments, write_jsonl


@pytest.mark.parametrize(
    ("command", "settings", "num_tests"),
    [
        ([REPOSITORY / "train.py"], ["batch.device_seconds=3", "data.num_workers=1"], 3),
        (["-m", "harken", "train"], ["batch.seconds=2", "recipe=ctc_lstm"], 1),
    ],
    ids=["with accumulation and workers", "with fewer clips than ranks"],
)
def test_two_processes_train_and_score_as_one_does(train, tmp_path, command, settings, num_tests):
    write_jsonl(tmp_path / "test.jsonl", demo_rows(num_tests, "test"))
    settings = [*settings, "trainer.max_steps=7"]
    train(*settings, "batch.device_seconds=100", "data.num_workers=0", f"run_dir={tmp_path / 'one'}")
    arguments = run_arguments(tmp_path, *settings, "trainer.devices=2")
    process = subprocess.run(
        [sys.executable, *command, *arguments], capture_output=True, text=True, timeout=240
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Test WER") == process.stderr.count("on 2 x cpu") == 1
    assert "Warning" not in process.stderr
    one, two = (
        list(csv.DictReader((tmp_path / run / "metrics.csv").read_text().splitlines()))
        for run in ("one", "run")
    )
    for column in ("loss", "grad_norm"):
        assert [float(row[column]) for row in two] == pytest.approx(
            [float(row[column]) for row in one], rel=1e-3
        )
    assert json.loads((tmp_path / "run/results.json").read_text())["test"]["utterances"] == num_tests
