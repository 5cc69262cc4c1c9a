import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from harken.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARKEN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def corpora():
    """The folder of real speech: `an4/`, `LibriSpeech/` and `formats/`."""
    folder = os.environ.get("HARKEN_CORPORA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("HARKEN_CORPORA does not name a folder of real corpora")
    return Path(folder).resolve()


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
