"""Runs that earlier versions wrote. They must load, and resume, in every later one. Never edit them."""

import json
import shutil
from pathlib import Path

import pytest

import harken

RUNS = [
    (file.parent, recipe)
    for file in sorted(Path(__file__).with_name("stored").glob("*/runs.json"))
    for recipe in json.loads(file.read_text())
]


@pytest.mark.parametrize(("folder", "recipe"), RUNS, ids=lambda value: Path(value).name)
def test_a_stored_model_writes_the_same_text_and_its_checkpoint_resumes(harken_cli, tmp_path, folder, recipe):
    home = shutil.copytree(folder, tmp_path / "stored")
    for file in home.rglob("*.json"):
        file.write_bytes(file.read_bytes().replace(b"@HOME@", bytes(home)))
    stored = json.loads((home / "runs.json").read_text())[recipe]
    (best,) = harken.load(home / recipe / "model", "cpu").transcribe(home / stored["audio"])[0].nbest
    assert (best.text, best.score) == (stored["text"], pytest.approx(stored["score"], rel=1e-3))
    outcome = harken_cli("train", *stored["arguments"], "trainer.max_steps=5")
    assert (outcome.status, "Resuming from step 4" in outcome.err) == (0, True), outcome.err
