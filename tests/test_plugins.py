"""The plug-in in the manual, as a user would run it."""

import re

import pytest
from small import REPOSITORY, run_arguments

import harken
from harken.encoders import ENCODERS


@pytest.fixture
def train_plugin(harken_cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ENCODERS, "_specs", ENCODERS.kinds())
    (example,) = re.findall(
        r"```python\n(.*?)```", (REPOSITORY / "docs/architecture.md").read_text(), re.DOTALL
    )

    def run(module, edit=lambda code: code):
        (tmp_path / f"{module}.py").write_text(edit(example))
        arguments = [item for item in run_arguments(tmp_path) if not item.startswith("encoder.")]
        return harken_cli("train", *arguments, f"plugins=[{module}]", "encoder=plugin", "encoder.kind=frames")

    return run


def test_the_example_trains_and_loads(train_plugin, tmp_path):
    assert train_plugin("good_plugin").status == 0
    assert harken.load(tmp_path / "run").model.encoder.output_dim == 64


def test_one_that_ignores_lengths_is_caught_before_step_one(train_plugin, tmp_path):
    outcome = train_plugin(
        "bad_plugin", lambda code: code.replace("inputs.grid()", "inputs.grid() - inputs.data.mean()")
    )
    assert (outcome.status, "sees padding" in outcome.err) == (2, True)
    assert not (tmp_path / "run/metrics.csv").exists()
