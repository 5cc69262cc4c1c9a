"""Real training processes on this machine."""

import csv
import os
import socket
import subprocess
import sys
import time

import pytest
import torch

HARKEN = [sys.executable, "-m", "harken", "train"]


def start(command, **environment):
    """In a process group of its own, as a shell's job is."""
    return subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | {key: str(value) for key, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert status is None or process.returncode == status, output
    return output


def wait_for_checkpoint(process, run, step):
    deadline = time.monotonic() + 400
    while not any(int(path.stem[5:]) >= step for path in (run / "checkpoints").glob("step-*.ckpt")):
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def curve(run, column):
    return [float(row[column]) for row in csv.DictReader((run / "metrics.csv").read_text().splitlines())]


def first_gradient(run):
    """After one step, each optimizer's running mean is a fixed multiple of the gradient."""
    (optimizer,) = torch.load(run / "checkpoints/step-000001.ckpt", weights_only=True)["optimizer_states"]
    states = [optimizer["state"][index] for index in sorted(optimizer["state"])]
    return torch.cat([state.get("exp_avg", state.get("velocity")).flatten() for state in states])


def assert_same_training(run, reference):
    expected = first_gradient(reference)
    assert (first_gradient(run) - expected).norm() <= 1e-5 * expected.norm()
    assert curve(run, "loss") == pytest.approx(curve(reference, "loss"), rel=1e-3)
    assert curve(run, "grad_norm")[0] == pytest.approx(curve(reference, "grad_norm")[0], rel=1e-5)
