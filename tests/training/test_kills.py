"""SIGKILL at random moments. HARKEN_KILLS sets how many."""

import os
import random
import signal
import time

import pytest
import torch
from launching import HARKEN, curve, finish, start, wait_for_checkpoint
from small import family_arguments, final_weights

NUM_KILLS = int(os.environ.get("HARKEN_KILLS", 1))
HARD = "encoder.dropout=0.2", "batch.device_seconds=3", "data.num_workers=1", "validation.every_steps=5"


@pytest.mark.parametrize(("devices", "recipe"), [(1, "ctc_conformer"), (2, "transducer")])
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(hub, tmp_path, devices, recipe):
    run, unbroken, dice = tmp_path / "run", tmp_path / "unbroken", random.Random(devices)
    settings = (
        f"trainer.devices={devices}",
        f"trainer.max_steps={12 * NUM_KILLS + 8}",
        "checkpoint.every_steps=2",
    )
    command = [*HARKEN, *family_arguments(recipe, hub, tmp_path, *HARD, *settings)]
    reference = start([*command, f"run_dir={unbroken}"])
    for kill in range(NUM_KILLS):
        process = start(command)
        wait_for_checkpoint(process, run, 12 * kill + dice.randint(2, 8))
        time.sleep(dice.uniform(0, 0.1))
        process.kill()  # The first process alone: the others must notice by themselves.
        finish(process, -signal.SIGKILL)
    assert "Resuming from step" in finish(start(command))
    finish(reference)
    torch.testing.assert_close(final_weights(run), final_weights(unbroken), rtol=0, atol=0)
    assert len({(folder / "model/model.safetensors").read_bytes() for folder in (run, unbroken)}) == 1
    assert curve(run, "loss") == curve(unbroken, "loss")
