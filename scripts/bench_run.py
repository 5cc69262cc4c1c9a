"""Trains a recipe, and compares the whole command's throughput with that of its bare step.

    python scripts/bench_run.py recipe=ctc_conformer data=an4 run_dir=NEW_FOLDER

The command's time covers start-up, checks, loading, validation, checkpoints and the test set. A bare step is
the loss, backward pass, clipping and optimizer, on batches of the same run that are already in memory.
The command is paused twice a minute to time them, so that a machine whose speed drifts affects both alike.
The comparison is for a CPU and a recipe that trains from scratch in one stage.
"""

import json
import math
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import torch

from harken.cli.composition import compose_recipe
from harken.data.sets import join, read_sets
from harken.training.acceleration import accelerate, candidates
from harken.training.auto import CorpusFacts
from harken.training.hardware import keep_freed_memory
from harken.training.preparation import prepare
from harken.training.run_folder import RunFolder

NUM_STEPS, TURN_SECONDS = 25, 30
CPU = torch.device("cpu")


class BareStep:
    def __init__(self, overrides: list[str], scratch: Path) -> None:
        recipe = compose_recipe(overrides)
        data = recipe.resolve(CorpusFacts()).data
        sets = read_sets(data, data.locate())
        self.experiment = recipe.resolve(CorpusFacts.of(join(sets.train), data.normalizer))
        folder, encoder = self.experiment.folder, self.experiment.encoder
        if folder.exists():
            sys.exit(f"{folder} exists, so the run would not start at step 1. Set run_dir.")
        if self.experiment.schedule.has_first_stage:
            sys.exit("This recipe has a first stage, whose steps cost less than those timed here.")
        prepared = prepare(self.experiment, sets, RunFolder(scratch), 0, writes=True)
        self.plan = prepared.loader.plan
        accelerate(encoder, candidates(encoder, CPU, "32-true"), CPU, nullcontext)
        self._model = prepared.saved.model.train()
        self._optimizer = self.experiment.optimizer.build(self._model)
        self._shares = [prepared.loader[step] for step in range(NUM_STEPS)]
        self._run()

    def throughput(self) -> float:
        started = time.monotonic()
        self._run()
        return sum(share.seconds for share in self._shares) / (time.monotonic() - started)

    def _run(self) -> None:
        weights = list(self._model.parameters())
        for share in self._shares:
            for batch in share.batches:
                loss = self._model(batch)
                (loss.sum / loss.count).backward()
            torch.nn.utils.clip_grad_norm_(
                weights, self.experiment.optimizer.clip_norm or math.inf, foreach=True
            )
            self._optimizer.step()
            self._optimizer.zero_grad()


def take_turns(command: list[str], bare: BareStep) -> tuple[float, list[float]]:
    """The seconds for which the command ran, and the bare step's throughput after each of its turns."""
    elapsed, rates, process = 0.0, [], subprocess.Popen(command)
    while process.returncode is None:
        started = time.monotonic()
        with suppress(subprocess.TimeoutExpired):
            process.wait(TURN_SECONDS)
        process.send_signal(signal.SIGSTOP)
        elapsed += time.monotonic() - started
        try:
            rates.append(bare.throughput())
        finally:
            process.send_signal(signal.SIGCONT)
    if process.returncode:
        sys.exit(process.returncode)
    return elapsed, rates


def main(overrides: list[str]) -> None:
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        bare = BareStep(overrides, Path(scratch))
    command = [sys.executable, "-m", "harken", "train", *overrides, "trainer.accelerator=cpu"]
    elapsed, rates = take_turns(command, bare)
    steps = json.loads(RunFolder(bare.experiment.folder).results.read_text())["steps"]
    whole = sum(bare.plan.step(step).seconds.sum() for step in range(steps)) / elapsed
    mean = statistics.fmean(rates)
    print(f"Bare step: {mean:,.0f} audio s/s, from {min(rates):,.0f} to {max(rates):,.0f} over the run.")
    print(f"Whole command: {whole:,.0f} audio s/s over {elapsed / 60:.1f} min, {whole / mean:.0%} of that.")


if __name__ == "__main__":
    main(sys.argv[1:])
