"""A row's prompt and its other fields, from each format to a corpus and back to a manifest."""

import datetime
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clips import clip_row, noise, write_manifest

from harken.data.audit import audit
from harken.data.memory import as_path

FIELDS = {"gender": "f", "Age": 41, "snr": 12.5, "read": True, "tags": ["a", "b"]}
PROMPT = " Names: Zoë, =Ann "


def test_json_keeps_other_fields_with_their_types(read, tmp_path):
    row = {"audio": "a.wav", "path": "old/a.wav", "text": "a", "spk": 3, "prompt": PROMPT, "note": None}
    (kept,) = read(write_manifest(tmp_path / "m.jsonl", [row | FIELDS])).kept
    assert kept.prompt == PROMPT
    assert kept.fields == FIELDS


@pytest.mark.parametrize("prompt", [None, "", " "])
def test_an_empty_prompt_is_none(read, tmp_path, prompt):
    rows = [{"audio": "a.wav", "text": "a", "prompt": prompt}]
    assert read(write_manifest(tmp_path / "m.jsonl", rows)).kept[0].prompt is None


def test_a_prompt_that_is_no_text_is_a_problem(read, tmp_path):
    rows = [{"audio": "a.wav", "text": "a", "prompt": ["Ann"]}]
    assert read(write_manifest(tmp_path / "m.jsonl", rows)).faults == [(1, "wrong_type")]


def test_a_table_keeps_its_filled_cells_and_bad_bytes_there_spoil_no_row(read, write):
    table = b"audio,text,from,to,split,town,\na.wav,a,en,de,train,,\nb.wav,b,en,fr,train,K\xf6ln,\n"
    first, second = read(write("m.csv", table)).kept
    assert first.fields == {"from": "en", "to": "de", "split": "train"}
    assert second.fields["town"].startswith("K")


def test_the_question_in_spontaneous_common_voice_is_no_prompt(read, write):
    (row,) = read(write("m.tsv", "client_id\taudio_file\tprompt\ttranscription\nx\ta.mp3\tWhy?\tso\n")).kept
    assert row.prompt is None
    assert row.fields == {"question": "Why?"}


def test_kaldi_gives_a_field_for_each_table(read, write, tmp_path):
    files = {"wav.scp": "r a.wav", "text": "u hi", "segments": "u r 0 1", "utt2spk": "u s", "spk2utt": "s u"}
    files |= {"spk2gender": "s f", "utt2emotion": "u glad", "reco2room": "r hall", "utt2prompt": "u Ann Lee"}
    for name, content in (files | {"reco2dur": "r 9", "utt2spk.bak": "u t"}).items():
        write(name, content)
    (row,) = read(tmp_path).kept
    assert row.prompt == "Ann Lee"
    assert row.fields == {"gender": "f", "emotion": "glad", "room": "hall"}


def test_lhotse_gives_gender_and_custom_fields(read, tmp_path):
    recording = {"id": "r", "duration": 2, "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
    supervision = {
        "id": "u",
        "start": 0,
        "duration": 1,
        "text": "a",
        "gender": "f",
        "custom": {"prompt": "p"},
    }
    cut = {"id": "c", "recording": recording, "supervisions": [supervision], "custom": {"snr": 3, "x": {}}}
    (row,) = read(write_manifest(tmp_path / "cuts.jsonl", [cut])).kept
    assert row.prompt == "p"
    assert row.fields == {"gender": "f", "snr": 3}


def test_shards_keep_fields_but_not_the_times_of_audio_that_is_cut_already(read, tmp_path):
    labels = {"text": "a", "start": 3.0, "prompt": PROMPT} | FIELDS
    rows = [labels | {"audio": b"RIFF", "vector": [0.5] * 9}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, content in {"u.wav": b"RIFF", "u.json": json.dumps(labels).encode()}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    for name in ("a.parquet", "a.tar"):
        (row,) = read(tmp_path / name).kept
        assert (row.prompt, row.fields) == (PROMPT, FIELDS)


def test_rows_in_memory_keep_their_fields(read):
    row = {"audio": noise(0.1), "sample_rate": 16000, "text": "a", "day": datetime.date(2024, 5, 1)}
    (kept,) = read(as_path([row | FIELDS | {"vector": noise(0.1)}])).kept
    assert kept.fields == FIELDS | {"day": "2024-05-01", "sample_rate": 16000}


def test_fields_reach_the_corpus_and_leave_its_fingerprint_alone(tmp_path):
    row = clip_row(tmp_path, "a.wav", 1)
    plain = audit(write_manifest(tmp_path / "plain.jsonl", [row])).corpus
    rich = audit(write_manifest(tmp_path / "rich.jsonl", [row | FIELDS | {"prompt": PROMPT}])).corpus
    assert (rich[0].prompt, rich[0].fields) == (PROMPT, FIELDS)
    assert rich.fingerprint == plain.fingerprint


def test_convert_writes_them_back(read, harken_cli, tmp_path):
    rows = [
        {"audio": "a.wav", "text": "a"},
        {"audio": "b.wav", "text": "b", "prompt": "=x", "n": -2} | FIELDS,
    ]
    source = write_manifest(tmp_path / "m.jsonl", rows)
    for name in ("out.jsonl", "out.csv"):
        assert harken_cli("convert", source, tmp_path / name).status == 0
    assert read(tmp_path / "out.jsonl").kept[1].fields == FIELDS | {"n": -2}
    first, second = read(tmp_path / "out.csv").kept
    assert (first.prompt, first.fields) == (None, {})
    assert second.prompt == "=x"
    cells = {"gender": "f", "Age": "41", "snr": "12.5", "read": "true", "tags": '["a", "b"]', "n": "-2"}
    assert second.fields == cells
