"""`--where`, `--limit` and `--by` in the commands that have a model."""

import json

from small import demo_rows, write_jsonl


def with_rooms(path, rows):
    return write_jsonl(path, [row | {"room": ("hall", "car")[at % 2]} for at, row in enumerate(rows)])


def test_a_run_trains_on_a_slice_and_scores_each_value(train, tmp_path):
    for split, count in (("train", 24), ("dev", 4), ("test", 3)):
        with_rooms(tmp_path / f"{split}.jsonl", demo_rows(count, split))
    assert "Did you mean 'room'" in train("validation.by=rooms").err
    outcome = train("data.where=room==car", "data.limit=10", "validation.by=room")
    assert "train: 10 utterances" in outcome.err
    by = json.loads((tmp_path / "run/results.json").read_text())["test"]["by"]["room"]
    assert {value: part["utterances"] for value, part in by.items()} == {"car": 1, "hall": 2}
    assert "<th>Room</th>" in (tmp_path / "run/report.html").read_text()


def test_evaluate_and_score_agree_on_a_slice(harken_cli, trained, tmp_path):
    corpus = with_rooms(tmp_path / "a.jsonl", demo_rows(4, "test"))
    whole = json.loads(
        harken_cli("evaluate", trained, corpus, "--by", "room", "--out", tmp_path, "--json").out
    )
    for command in (("evaluate", trained, corpus), ("score", tmp_path / "hypotheses.jsonl")):
        assert (
            json.loads(harken_cli(*command, "--where", "room = car", "--json").out)
            == whole["by"]["room"]["car"]
        )


def test_transcribe_chooses_among_plain_files_too(harken_cli, trained):
    files = [row["audio_filepath"] for row in demo_rows(4, "test")]
    lines = harken_cli("transcribe", trained, *files, "--where", f"audio != {files[0]}", "--limit", 2).out
    assert [line.split("\t")[0] for line in lines.splitlines()] == files[1:3]
