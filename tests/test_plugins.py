"""The plug-ins in the manual, as a user would run them."""

import re

import pytest
from small import REPOSITORY, family_arguments, run_arguments

import harken
from harken.encoders import ENCODERS
from harken.nn.projectors import PROJECTORS


def examples():
    return re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/plugins.md").read_text(), re.DOTALL)


@pytest.fixture
def train_plugin(harken_cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ENCODERS, "_specs", ENCODERS.kinds())
    example = examples()[0]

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


@pytest.mark.parametrize("leaks", [False, True])
def test_the_projector_example_trains_unless_it_sees_padding(harken_cli, hub, tmp_path, monkeypatch, leaks):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(PROJECTORS, "_specs", PROJECTORS.kinds())
    code = examples()[1].replace("frames.grid()", "frames.data" if leaks else "frames.grid()")
    (tmp_path / f"projector_{leaks}.py").write_text(code)
    arguments = [
        item
        for item in family_arguments("slam_asr", hub, tmp_path)
        if "projector" not in item.partition("=")[0]
    ]
    outcome = harken_cli("train", *arguments, f"plugins=[projector_{leaks}]", "projector=pooling")
    assert (outcome.status, "sees padding" in outcome.err) == (2 * leaks, leaks)
    assert leaks or type(harken.load(tmp_path / "run").model.projector).__name__ == "Pooling"
