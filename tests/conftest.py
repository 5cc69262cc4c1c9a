import gc
import os
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from small import REPOSITORY, family_arguments, run_arguments

from harken.cli.main import main

os.environ["HF_HUB_OFFLINE"] = "1"  # The tests of downloads have processes and a server of their own.

gc.set_threshold(100_000)  # Searching the modules of torch and transformers took a twelfth of the time.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARKEN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def recipes_composed_once():
    """Hydra takes longer than a small run does. The bundled files cannot change during the tests."""
    from harken.config.composition import Composer

    plain, known = Composer._own_length, {}

    def own_length(self, groups):
        recipe = dict(group.split("=") for group in groups)["recipe"]
        if not self.index.groups["recipe"][recipe].is_relative_to(REPOSITORY):
            return plain(self, groups)
        return known.get(key := tuple(groups)) or known.setdefault(key, plain(self, groups))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Composer, "_own_length", own_length)
        yield


@pytest.fixture(scope="session")
def corpora():
    """The folder of real speech: `an4/`, `LibriSpeech/` and `formats/`."""
    folder = os.environ.get("HARKEN_CORPORA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("HARKEN_CORPORA does not name a folder of real corpora")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """Gives the folder of a small random model by its family's name."""
    import tiny_hub

    return cache(lambda name: tiny_hub.save(name, tmp_path_factory.mktemp(name)))


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def harken_cli(capsys):
    """Run a `harken` command in this process."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def train(harken_cli, tmp_path):
    """Run `harken train` on a small model and corpus, into `tmp_path`/run."""
    return lambda *overrides: harken_cli("train", *run_arguments(tmp_path, *overrides))


@pytest.fixture
def sweeps_in_process(monkeypatch):
    """A sweep starts a process for each run, which would take longer than the runs do."""

    def start(command, cwd):
        return nullcontext(SimpleNamespace(pid=0, wait=lambda: main(command[3:])))

    monkeypatch.setattr("harken.training.runs.sweep.subprocess", SimpleNamespace(Popen=start))


@pytest.fixture
def train_family(harken_cli, hub, tmp_path):
    """The same for any recipe, on small random parts."""
    return lambda recipe, *overrides: harken_cli(
        "train", *family_arguments(recipe, hub, tmp_path, *overrides)
    )


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run folder, beside its manifests. Barely trained, its model still writes varied text."""
    folder = tmp_path_factory.mktemp("trained")
    assert main(["train", *run_arguments(folder, "optimizer.lr=1e-5")]) == 0
    return folder / "run"
