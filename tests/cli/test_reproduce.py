import json
import subprocess
import sys

import pytest
import yaml
from small import REPOSITORY, run_arguments

GENERAL = {
    "ctc_conformer",
    "ctc_transformer",
    "ctc_lstm",
    "ctc_attention",
    "transducer",
    "slam_asr",
    "finetune_ctc",
    "finetune_speech_llm",
    "finetune_transducer",
    "finetune_whisper",
}


@pytest.fixture
def reproduce(harken_cli, tmp_path, monkeypatch):
    """A baseline of four steps on a few demo clips, run from an empty folder."""
    monkeypatch.chdir(tmp_path)
    run_arguments(tmp_path)

    def run(target, *overrides):
        recipe = {
            "defaults": ["ctc_conformer", "_self_"],
            "baseline": {"target": target, "tolerance": 1, "source": "A test.", "parameters": 1},
            "data": {split: f"{split}.jsonl" for split in ("train", "dev", "test")},
            "encoder": {"num_layers": 1, "dim": 16},
            "batch": {"seconds": 8},
            "trainer": {"max_steps": 4, "accelerator": "cpu"},
        }
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(recipe))
        return harken_cli("reproduce", "mine", "--config-dir", tmp_path, *overrides)

    return run


def test_the_verdict_follows_the_target_and_a_run_cut_short_never_passes(reproduce, tmp_path):
    short = reproduce(10_000, "trainer.max_steps=2", "--json")
    assert (short.status, json.loads(short.out)["reproduced"]) == (1, False)
    whole = reproduce(10_000, "--json")
    verdict = json.loads(whole.out)
    results = json.loads((tmp_path / "runs/mine/train/results.json").read_text())
    assert (whole.status, verdict["reproduced"], verdict["target"], verdict["tolerance"]) == (
        0,
        True,
        10_000,
        1,
    )
    assert (verdict["wer"], results["steps"]) == (results["test"]["wer"], 4)
    assert "Resuming" not in whole.err  # The short trial had a folder of its own.
    assert reproduce(verdict["wer"] - 0.9).status == 0
    missed = reproduce(verdict["wer"] - 1.1)
    assert (missed.status, "mine is not reproduced" in missed.out) == (1, True)


@pytest.mark.parametrize("override", ["data.test=dev.jsonl", "data.train=dev.jsonl", "debug=overfit"])
def test_other_data_is_refused_before_training(reproduce, override):
    outcome = reproduce(5, override)
    assert (outcome.status, "its own data alone" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "message"), [("ctc_conformer", "general recipe"), ("an4_slam", "Did you mean 'an4_slam_asr'?")]
)
def test_only_a_baseline_can_be_reproduced(harken_cli, name, message):
    outcome = harken_cli("reproduce", name)
    assert (outcome.status, message in outcome.err) == (2, True)


def test_recipes_never_shows_a_published_figure_as_ours(harken_cli):
    listed = {row["name"]: row for row in json.loads(harken_cli("recipes", "--json").out)}
    assert {name for name, row in listed.items() if row["status"] == "general"} == GENERAL
    for name in listed.keys() - GENERAL:
        assert listed[name]["status"] == ("measured" if listed[name]["measured"] else "not run at full scale")
    assert not any(listed[name]["measured"] for name in listed if name.startswith("librispeech"))
    (line,) = (line for line in harken_cli("recipes").out.splitlines() if "librispeech960_slam_asr" in line)
    assert line.split(maxsplit=4)[1:] == ["2.28", "+", "0.3", "not run at full scale"]


def test_the_table_in_the_docs_is_that_of_the_recipes():
    check = subprocess.run([sys.executable, REPOSITORY / "scripts/baseline_table.py", "--check"], check=False)
    assert check.returncode == 0


def test_a_length_in_epochs_is_held_against_one_in_steps(reproduce):
    assert [reproduce(10_000, f"trainer.max_epochs={epochs}").status for epochs in (0.3, 1)] == [1, 0]
