"""`harken.evaluate`, `check` and `align` give what their commands print."""

import json
import subprocess
import sys

import jiwer
import pytest
import soundfile
from small import demo_rows, read_jsonl, write_jsonl

import harken


def as_printed(result, printed):
    """The attributes of `result` that `printed` has keys for, at every depth."""
    if isinstance(printed, dict):
        parts = {key: result[key] if isinstance(result, dict) else getattr(result, key) for key in printed}
        return {key: as_printed(part, printed[key]) for key, part in parts.items()}
    if isinstance(printed, list):
        return [as_printed(*pair) for pair in zip(result, printed, strict=True)]
    return result


@pytest.fixture
def corpus(tmp_path):
    rows = demo_rows(4, "test")
    speakers = ["ann", "bo", "ann", None]
    return write_jsonl(
        tmp_path / "rows.jsonl", [row | {"speaker": name} for row, name in zip(rows, speakers, strict=True)]
    )


def test_evaluate_returns_what_the_commands_print(harken_cli, trained, corpus, tmp_path):
    by = "--by", "speaker,language", "--json"
    printed = json.loads(harken_cli("evaluate", trained, corpus, "--beam", 2, "--out", tmp_path, *by).out)
    result = harken.evaluate(harken.load(trained), corpus, by=["speaker", "language"], beam=2)
    assert as_printed(result, printed) == printed
    assert json.loads(harken_cli("score", tmp_path / "hypotheses.jsonl", *by).out) == printed


def test_each_group_is_scored_on_its_own_rows(trained, corpus, tmp_path):
    groups = harken.evaluate(trained, corpus, by="speaker", out=tmp_path).by["speaker"]
    rows = read_jsonl(tmp_path / "hypotheses.jsonl")[::2]
    expected = jiwer.cer([row["reference"] for row in rows], [row["hypothesis"] for row in rows])
    assert {name: part.utterances for name, part in groups.items()} == {"": 1, "ann": 2, "bo": 1}
    assert groups["ann"].cer == pytest.approx(100 * expected)


def test_an_unknown_field_is_refused_before_any_work(corpus):
    with pytest.raises(harken.HarkenError, match=r"grouped by 'accent'.*language, speaker"):
        harken.evaluate("no/model", corpus, by=["accent"])


def test_rows_in_memory_score_as_their_files_do(trained, corpus):
    rows = read_jsonl(corpus)
    clips = [soundfile.read(row["audio_filepath"], dtype="float32") for row in rows]
    arrays = [
        {"audio": samples, "sample_rate": rate, "text": row["text"]}
        for row, (samples, rate) in zip(rows, clips, strict=True)
    ]
    assert harken.evaluate(trained, arrays).characters == harken.evaluate(trained, corpus).characters


def test_check_returns_what_the_command_prints(harken_cli, corpus, tmp_path):
    faulty = write_jsonl(tmp_path / "faulty.jsonl", [*read_jsonl(corpus), {"audio_filepath": "gone.wav"}])
    printed = json.loads(harken_cli("check", corpus, faulty, "--json").out)
    report = harken.check(corpus, faulty)
    assert report.sets[str(corpus)].seconds == printed.pop("sets")[str(corpus)]["seconds"]
    assert as_printed(report, printed) == printed
    assert len(report.overlap[0].audio) == 4


def test_check_takes_a_recipe_with_overrides(corpus):
    report = harken.check(corpus, recipe="ctc_conformer", overrides={"data.max_seconds": 0.5})
    assert [problem.reason for problem in report.problems] == ["above_max_seconds"] * 4


def test_align_returns_what_the_command_prints(harken_cli, trained, corpus):
    write_jsonl(corpus, [*read_jsonl(corpus)[:1], {"audio_filepath": "gone.wav", "text": "a"}])
    printed = [json.loads(line) for line in harken_cli("align", trained, corpus, "--json").out.splitlines()]
    aligned, failed = harken.align(trained, corpus)
    assert as_printed([aligned, failed], printed) == printed
    assert [word.word for word in aligned.words] == read_jsonl(corpus)[0]["text"].split()
    assert "rows.jsonl:2" in failed.error


def test_neither_the_package_nor_its_help_imports_torch():
    program = """
import contextlib, sys
from harken.cli.main import main
for command in ([], ["transcribe"], ["evaluate"], ["align"], ["tune"], ["export"], ["check"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


def test_an_output_may_start_at_the_home_folder(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    harken.evaluate(trained, trained.parent / "test.jsonl", out="~/scores")
    assert (tmp_path / "home/scores/score.json").exists()


def test_missing_replacements_are_a_harken_error(tmp_path):
    with pytest.raises(harken.HarkenError, match="the replacements cannot be read"):
        harken.evaluate("model", "data", replacements=tmp_path / "nosuch.json")
