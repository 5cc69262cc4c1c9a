"""The GPU's benchmark, at a size that a CPU takes in seconds."""

import importlib
import json
from types import SimpleNamespace

import pytest
from small import REPOSITORY

import harken


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    script = importlib.import_module("bench_gpu")

    def run(*arguments):
        status = script.main([*arguments, "--small", "--json", "--out", str(tmp_path)])
        return status, capsys.readouterr().out

    run.script = script
    return run


def test_the_step_is_timed_and_profiled(bench, tmp_path):
    assert bench("--here", "step", "--device", "cpu", "--steps", "2", "--scratch", str(tmp_path))[0] == 0
    lines = (tmp_path / "results.jsonl").read_text().splitlines()
    figures = {key: value for line in lines for key, value in json.loads(line).items()}
    assert figures["audio_s_per_s"] * figures["step_ms"] / 1000 == pytest.approx(30, rel=0.5)
    assert figures["share_of_peak"] > 0
    assert figures["kernel_ms"]


def test_a_dry_run_outlives_a_part_that_hangs_and_counts_the_waits_of_ctc(bench, monkeypatch):
    monkeypatch.setitem(bench.script.PARTS, "shapes", bench.script.Part("counting.shapes", limit_seconds=0))
    status, output = bench("--dry-run", "--parts", "shapes", "traffic-without-all")
    result = json.loads(output)
    assert status == 1
    assert result["device"] is result["audio_s_per_s"] is result["share_of_peak"] is None
    assert "stopped after" in result["parts"]["shapes"]["error"]
    plain = result["parts"]["traffic-without-all"]
    assert sum(count for place, count in plain["waits"].items() if "ctc_loss" in place) == 6
    assert 0 < plain["forward_and_backward_gb"] < plain["traffic_gb"]


@pytest.mark.parametrize(("name", "size"), [("whisper", 51865), ("parakeet-tdt", 8192)])
def test_a_random_model_loads_with_the_real_vocabularys_size(bench, tmp_path, name, size):
    from gpu.random_models import random_model

    folder = random_model(SimpleNamespace(scratch=tmp_path, small=True, device="cpu"), name)
    assert harken.load(folder).tokenizer.vocab_size == pytest.approx(size, rel=0.01)
