import pytest
from hypothesis import given
from hypothesis import strategies as st
from small import demo_rows, write_jsonl

from harken.data.audit import audit
from harken.report import page
from harken.scoring import Transcript, score
from harken.scoring.scores import Edits
from harken.text.normalizers import Normalizer

texts = st.lists(st.sampled_from(["a", "b", "天气"]), max_size=5).map(" ".join)


@given(st.lists(st.tuples(texts, texts, st.sampled_from("xy"), st.floats(0.1, 50)), min_size=1, max_size=6))
def test_every_breakdown_adds_up_to_the_score(rows):
    transcripts = [Transcript(str(index), *row[:3]) for index, row in enumerate(rows)]
    result = score(transcripts, Normalizer())
    total, seconds = result.mixed, [row[3] for row in rows]
    found = [
        page.Difference.of(*row, Normalizer(), result.metric)
        for row in zip(transcripts, seconds, strict=True)
    ]
    for groups in (page.by_field(found)["speaker"], page.by_duration(found)):
        assert sum((group.edits for group in groups), Edits()) == total
    assert page.confusions(found).total() == total.errors


def test_the_page_leads_with_the_rate_that_the_command_prints(tmp_path):
    corpus = audit(write_jsonl(tmp_path / "a.jsonl", demo_rows(2, "test"))).corpus
    transcripts = [Transcript("1", "good day", "今天天气好"), Transcript("2", "turn left", "turn left")]
    scored = page.ScoredSet("test", corpus, transcripts, score(transcripts, Normalizer()))
    page.write_report(tmp_path / "report.html", "model", [scored], Normalizer(), "")
    assert str(scored.score).startswith("WER 50.00%")
    assert "50.00%</span> WER" in (text := (tmp_path / "report.html").read_text("utf-8"))
    assert "2 wrong of 2" in text


@pytest.mark.parametrize(("mixed", "title"), [(90, "Dev WER, %"), (20, "Dev mixed error rate, %")])
def test_so_does_the_dev_curve(tmp_path, mixed, title):
    (tmp_path / "metrics.csv").write_text(f"step,dev_wer,dev_mixed_error_rate\n1,,\n2,90,{mixed}\n")
    assert [(chart.title, chart.last) for chart in page._charts_of(tmp_path / "metrics.csv")] == [
        (title, str(mixed))
    ]


def test_each_field_gets_a_whole_table_and_many_numbers_get_bands():
    fields = [{"town": f"t{at % 20}", "snr": at / 2, "sentence_id": f"s{at}"} for at in range(40)] + [{}]
    rows = [Transcript(str(at), "a", "ab"[at % 2], fields=each) for at, each in enumerate(fields)]
    found = [page.Difference.of(row, 1.0, Normalizer(), "wer") for row in rows]
    tables = page.by_field(found)
    assert list(tables) == ["town", "snr"]
    assert len(tables["town"]) == 21
    assert [(band.name, band.utterances) for band in tables["snr"]] == [
        *((f"{low:g} to {low + 3.5:g}", 8) for low in range(0, 20, 4)),
        ("", 1),
    ]
    assert len(page.by_field(found, ["sentence_id"])["sentence_id"]) == 41
