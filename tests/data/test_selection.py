"""`--where`, `--limit` and `--by`."""

import json
import operator

import jiwer
import pytest
from clips import clip_row, write_manifest
from hypothesis import given
from hypothesis import strategies as st

from harken.data.audit import audit
from harken.data.reading import ReadOptions, Selection
from harken.data.selection import select
from harken.data.sets import Audited, make_sets
from harken.data.spec import DataSpec
from harken.errors import HarkenError

ROWS = [
    {"id": "a", "speaker": "007", "Age Group": "old", "snr": 3, "read": True, "day": "2024-05-31T10:00"},
    {"id": "b", "speaker": "7", "Age Group": "young", "snr": "12,5", "read": "FALSE", "tags": ["x", "y"]},
    {"id": "c", "speaker": None, "snr": "3.0", "town": "Ko\u0308ln, Mitte", "day": "2023-12-01"},
]


def chosen(*where, limit=None, rows=ROWS):
    found = select(rows, Selection(where=where, limit=limit), lambda row, _: row, "rows")
    return "".join(row["id"] for row in found)


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        ("speaker == 7", "b"),
        ("client_id=007", "a"),
        ("speaker != 7", "ac"),
        ("speaker == ''", "c"),
        ("age_group in old, young", "ab"),
        ("'Age Group' not in ['old']", "bc"),
        ("snr == 3", "ac"),
        ("snr>3", "b"),
        ("read == false", "b"),
        ("tags == y", "b"),
        ("town == 'Köln, Mitte'", "c"),
        ("town in 'Köln, Mitte', Bonn (Nord)", "c"),
        ("town != 'a and b = c'", "abc"),
        ("town contains KÖLN", "c"),
        ("town not contains mitte", "ab"),
        ("day <= 2024-05-31", "ac"),
        ("day >= 2024-01", "a"),
    ],
)
def test_conditions(condition, ids):
    assert chosen(condition) == ids


@given(st.lists(st.none() | st.integers(0, 4), max_size=8), st.integers(0, 4), st.none() | st.integers(1, 4))
def test_the_limit_takes_the_first_rows_that_meet_every_condition(values, bound, limit):
    rows = [{"id": str(at), "n": value} for at, value in enumerate([*values, bound])]
    for sign, compare in {"<=": operator.le, ">=": operator.ge, "==": operator.eq}.items():
        ids = [row["id"] for row in rows if row["n"] not in (None, 9) and compare(row["n"], bound)]
        assert chosen(f"n {sign} {bound}", "n != 9", limit=limit, rows=rows) == "".join(ids[:limit])


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("snr", "FIELD OP VALUE"),
        ("snr => 3", "FIELD OP VALUE"),
        ("snr < 10s", "needs a number"),
        ("snr != 3 and read == true", "two conditions"),
        ("speaker != '7' and town == 'x'", "two conditions"),
        ("snr != 3 and town in x", "two conditions"),
        ("snrr != 3", "Did you mean 'snr'"),
        ("age group == teen", "'old', 'young'"),
    ],
)
@pytest.mark.parametrize("limit", [None, 1])
def test_a_mistaken_condition_is_refused(condition, message, limit):
    with pytest.raises(HarkenError, match=message):
        chosen(condition, limit=limit)


def test_long_numbers_and_brackets_keep_their_values():
    rows = [{"id": "a", "n": 2**60, "who": "Bo (guest)"}, {"id": "b", "n": 2**60 + 1, "who": "Cy"}]
    assert chosen(f"n == {2**60}", rows=rows) == chosen("who in Ann,Bo (guest)", rows=rows) == "a"


def test_values_that_are_no_numbers_are_told_of(caplog):
    assert chosen("n < 5", rows=[{"id": "a", "n": "1,234"}, {"id": "b", "n": "1"}]) == "b"
    assert "'1,234' cannot meet 'n < 5'" in caplog.text


@pytest.fixture
def corpus(tmp_path):
    rows = [
        clip_row(tmp_path, f"{at}.wav", at, 0.2 + at / 10, id=str(at), part=("train", "test")[at % 2])
        for at in range(8)
    ]
    spoilt = [{"id": "8", "audio": "0.wav", "text": None}, {"id": "9", "audio": "gone.wav", "text": "a"}]
    return write_manifest(tmp_path / "m.jsonl", rows + [row | {"part": "other"} for row in spoilt])


def test_rows_that_were_not_asked_for_are_no_problems(corpus):
    found = audit(corpus, ReadOptions(where=["part == test", "duration > 0.45"], limit=2))
    assert [row.id for row in found.corpus] == ["3", "5"]
    assert not found.problems


def test_an_unusable_row_that_may_be_wanted_stays_a_problem(corpus):
    found = audit(corpus, ReadOptions(where="duration > 0.85"))
    assert [row.id for row in found.corpus] == ["7"]
    assert [problem.reason for problem in found.problems] == ["wrong_type", "missing_audio"]
    found = audit(corpus, ReadOptions(where="audio contains .wav"))
    assert [problem.reason for problem in found.problems] == ["wrong_type", "missing_audio"]


def test_an_unusable_row_of_kaldi_is_ruled_out_by_its_speakers_fields(corpus, tmp_path):
    tables = {
        "text": "a x\nb y",
        "wav.scp": "a ../0.wav",
        "utt2spk": "a ann\nb bo",
        "spk2gender": "ann f\nbo m",
    }
    (folder := tmp_path / "kaldi").mkdir()
    for name, content in tables.items():
        (folder / name).write_text(content)
    assert [problem.id for problem in audit(folder).problems] == ["b"]
    assert not audit(folder, ReadOptions(where="gender == f")).problems


def test_in_training_each_split_has_its_own_conditions(corpus):
    paths = {"train": corpus, "dev": corpus}
    spec = DataSpec(**paths, where="part == train", limit=3, dev_where="part == test")
    sets = make_sets(Audited.of(spec.locate(), spec.read_options), spec)
    assert [row.id for row in sets.train["m"]] == ["0", "2", "4"]
    assert [row.id for row in sets.dev["m"]] == ["1", "3", "5", "7"]
    assert not any(sets.left_out.values())


def test_convert_and_lm_take_a_slice(harken_cli, corpus, tmp_path):
    options = "--where", "part=test", "--limit", 2
    assert harken_cli("convert", corpus, tmp_path / "out.jsonl", *options).status == 0
    assert [json.loads(line)["id"] for line in (tmp_path / "out.jsonl").open()] == ["1", "3"]
    assert "4 words in 2 sentences" in harken_cli("lm", corpus, tmp_path / "a.arpa", *options).err


def test_score_groups_and_chooses_by_any_column(harken_cli, tmp_path):
    rows = [("a b", "a", "f", 3), ("c d e", "c x e", "m", 9), ("g", "h", "f", 5), ("i", "i", "", 20)]
    lines = ["text,pred_text,Gender,duration", *(",".join(map(str, row)) for row in rows)]
    (table := tmp_path / "h.csv").write_text("\n".join(lines))
    by = json.loads(harken_cli("score", table, "--by", "gender", "--json").out)["by"]["gender"]
    assert {value: part["utterances"] for value, part in by.items()} == {"": 1, "f": 2, "m": 1}
    assert by["f"]["wer"] == pytest.approx(100 * jiwer.wer(["a b", "g"], ["a", "h"]))
    assert json.loads(harken_cli("score", table, "--where", "duration < 6", "--json").out) == by["f"]
    compared = json.loads(harken_cli("compare", table, table, "--where", "gender = f", "--json").out)
    assert compared["a"] == by["f"]["wer"]
    assert "Did you mean 'Gender'" in harken_cli("score", table, "--by", "Gendre").err


def test_score_takes_the_speakers_from_either_file(harken_cli, tmp_path):
    (said := tmp_path / "r.csv").write_text("id,text\n1,a\n2,b")
    (heard := tmp_path / "h.csv").write_text("id,hypothesis,speaker\n1,a,ann\n2,c,bo")
    by = json.loads(harken_cli("score", said, heard, "--by", "speaker", "--json").out)["by"]["speaker"]
    assert {name: part["wer"] for name, part in by.items()} == {"ann": 0, "bo": 100}
