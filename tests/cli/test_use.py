"""`harken transcribe` and `harken evaluate`."""

import json
import shutil
import subprocess
import sys

import jiwer
import pytest
from small import demo_rows, read_jsonl, write_jsonl


def json_lines(outcome):
    return [json.loads(line) for line in outcome.out.splitlines()]


@pytest.mark.parametrize("split", ["dev", "test"])
def test_training_evaluate_score_and_jiwer_agree(harken_cli, trained, tmp_path, split):
    manifest = trained.parent / f"{split}.jsonl"
    (evaluated,) = json_lines(
        harken_cli("evaluate", trained, manifest, "--json", "--out", tmp_path, "--batch-seconds", 1)
    )
    (scored,) = json_lines(harken_cli("score", tmp_path / "hypotheses.jsonl", "--json"))
    in_training = json.loads((trained / "results.json").read_text())[split]
    assert evaluated == scored == in_training["sets"][split]
    rows = read_jsonl(tmp_path / "hypotheses.jsonl")
    assert [row["reference"] for row in rows] == [row["text"] for row in read_jsonl(manifest)]
    references, hypotheses = ([row[key] for row in rows] for key in ("reference", "hypothesis"))
    assert evaluated["wer"] == pytest.approx(100 * jiwer.wer(references, hypotheses))


def test_files_folders_and_corpora_are_transcribed_in_order(harken_cli, trained, tmp_path):
    paths = [row["audio_filepath"] for row in demo_rows(3, "test")]
    texts = [row["hypothesis"] for row in read_jsonl(trained / "hypotheses/test-test.jsonl")]
    (tmp_path / "folder").mkdir()
    copy = shutil.copy(paths[1], tmp_path / "folder")
    manifest = write_jsonl(tmp_path / "unlabelled.jsonl", [{"audio_filepath": path} for path in paths])
    rows = json_lines(
        harken_cli("transcribe", trained / "model", paths[2], tmp_path / "folder", manifest, "--json")
    )
    assert len(set(texts)) == 3
    assert [row["audio"] for row in rows] == [paths[2], copy, *paths]
    assert [row["text"] for row in rows] == [texts[2], texts[1], *texts]


def test_a_bad_file_is_reported_and_the_rest_are_transcribed(harken_cli, trained, tmp_path):
    (tmp_path / "bad.wav").write_text("not audio")
    outcome = harken_cli(
        "transcribe", trained, tmp_path / "bad.wav", demo_rows(1)[0]["audio_filepath"], "--json"
    )
    bad, good = json_lines(outcome)
    assert outcome.status == 2
    assert (bad["text"], "bad.wav" in bad["error"], bool(good["text"])) == (None, True, True)


def test_evaluate_never_scores_a_part_of_a_corpus(harken_cli, trained, tmp_path):
    manifest = write_jsonl(tmp_path / "m.jsonl", [*demo_rows(2), {"audio_filepath": "gone.wav", "text": "a"}])
    outcome = harken_cli("evaluate", trained, manifest, "--json")
    assert (outcome.status, outcome.out, "m.jsonl:3:" in outcome.err) == (2, "", True)


def test_using_a_model_imports_no_training_library(trained):
    program = f"""
import sys
from harken.cli.main import main
assert main(["transcribe", {str(trained)!r}, {str(trained.parent / "dev.jsonl")!r}]) == 0
assert main(["evaluate", {str(trained)!r}, {str(trained.parent / "dev.jsonl")!r}]) == 0
print({{"lightning", "hydra", "omegaconf", "transformers"}} & set(sys.modules))
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert process.stdout.splitlines()[-1] == "set()"
