import subprocess
from types import SimpleNamespace

import yaml

from harken.cli.main import main


def test_each_combination_gets_its_own_folder_and_a_mistake_starts_none(train, tmp_path, monkeypatch):
    monkeypatch.setattr(
        subprocess, "run", lambda command, check: SimpleNamespace(returncode=main(command[3:]))
    )
    assert train("--multirun", "seed=1,2", "optimizer=muon,nope").status == 2
    assert not (tmp_path / "run").exists()
    assert train("--multirun", "seed=range(1,3)", "optimizer=muon,adamw", "trainer.max_steps=1").status == 0
    configs = {
        path.parent.name: yaml.safe_load(path.read_text()) for path in tmp_path.glob("run/*/config.yaml")
    }
    assert {name: (config["seed"], config["optimizer"]["kind"]) for name, config in configs.items()} == {
        f"seed-{seed},optimizer-{kind}": (seed, kind) for seed in (1, 2) for kind in ("muon", "adamw")
    }
