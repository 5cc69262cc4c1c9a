"""The label audit."""

import json
import signal

import pytest
import soundfile
from lightning import Callback
from small import demo_rows, read_jsonl, run_arguments, write_jsonl
from tones import reader, speech

import harken
from harken.audio.source import Source
from harken.data.audit.suspects import Suspect
from harken.data.utterance import Utterance
from harken.errors import Interrupted
from harken.inference.recognizer import Recognizer


def suspect(text, heard):
    return Suspect.of(
        Utterance("a", text, Source("a.wav"), "f", 1), heard, (text.split(), heard.split()), 0.0
    )


@pytest.fixture
def spoilt(tmp_path):
    """Line 2 has another text, line 4 lacks words, and line 5 has some too many."""
    rows = []
    for count in range(8, 14):
        samples, words = speech(count)
        soundfile.write(tmp_path / f"{count}.wav", samples, 16000)
        rows.append({"audio_filepath": f"{count}.wav", "text": " ".join(word for word, _, _ in words)})
    rows[1]["text"] = "<script>some other</script> sentence altogether"
    rows[3]["text"] = " ".join(rows[3]["text"].split()[3:])
    rows[4]["text"] += " AND SO ON"
    return write_jsonl(tmp_path / "rows.jsonl", rows)


def test_spoilt_rows_come_first_with_their_reasons(harken_cli, spoilt, tmp_path, monkeypatch):
    monkeypatch.setattr(Recognizer, "load", lambda *_: reader())
    outcome = harken_cli("check", spoilt, "--model", "m", "--json", "--out", tmp_path / "page.html")
    assert outcome.status == 0
    suspects = json.loads(outcome.out)["suspects"]
    reasons = {row["line"]: row["reason"] for row in suspects[:3]}
    assert reasons == {2: "other_text", 4: "words_missing", 5: "words_added"}
    assert [row["reason"] for row in suspects[3:]] == ["agrees"] * 3
    assert [row.as_json() for row in harken.check(spoilt, model=reader()).suspects] == suspects
    page = (tmp_path / "page.html").read_text()
    assert page.count("<audio controls") == 3
    assert "<script>" not in page
    assert "rows.jsonl:4: words missing" in harken_cli("check", spoilt, "--model", "m").out


def test_a_lost_word_outranks_misspelt_names():
    heard = "then stephen dedalus went down to the sea"
    lost, misspelt = (
        suspect("then stephen dedalus went to the sea", heard),
        suspect(heard.replace("ph", "v"), heard),
    )
    assert lost.score > misspelt.score > suspect("to night", "tonight").score
    assert misspelt.reason == "words_differ"


@pytest.mark.parametrize(
    "options",
    [{"out": "page.html"}, {"model": reader(), "quick": True}, {"model": reader(), "out": "rows.jsonl"}],
)
def test_options_that_cannot_work_are_refused(spoilt, options):
    with pytest.raises(harken.HarkenError, match=r"[Ll]eave|Give a file"):
        harken.check(spoilt, **options)


def test_a_run_audits_its_own_rows(train, tmp_path):
    assert train("validation.audit_share=2").status == 0
    suspects = read_jsonl(tmp_path / "run/suspects.jsonl")
    outside = harken.check(tmp_path / "train.jsonl", model=tmp_path / "run").suspects
    assert {row["id"]: row["heard"] for row in suspects} == {row.id: row.heard for row in outside}
    assert "Training rows whose text may be wrong" in (tmp_path / "run/report.html").read_text()


def test_a_long_run_audits_early_once_and_not_while_a_signal_waits(tmp_path):
    class Witness(Callback):
        """The audit is due after step 20, the twentieth epoch, and a signal puts it off by one."""

        def on_train_batch_start(self, trainer, module, *_):
            if module.steps_done == 19:
                signal.raise_signal(signal.SIGTERM)
            if module.steps_done == 21:
                module.save(tmp_path / "early")

    def run(name, *overrides, **options):
        settings = run_arguments(tmp_path, "trainer.max_steps=30", *overrides)
        settings = [each for each in settings if not each.startswith(("recipe=", "run_dir="))]
        harken.train("ctc_conformer", run_dir=tmp_path / name, overrides=settings, **options)
        return (tmp_path / name / "model/model.safetensors").read_bytes()

    def heard(model):
        return {row.id: (row.heard, row.score) for row in harken.check(rows, model=model).suspects}

    rows, listed = write_jsonl(tmp_path / "train.jsonl", demo_rows(2)), tmp_path / "run/suspects.jsonl"
    with pytest.raises(Interrupted):
        run("run", callbacks=[Witness()])
    assert not listed.exists()
    assert run("run", callbacks=[Witness()]) == run("unaudited", "validation.audit_share=0")
    run("run", "trainer.max_steps=32")
    suspects = {row["id"]: (row["heard"], row["score"]) for row in read_jsonl(listed)}
    assert suspects == heard(tmp_path / "early") != heard(tmp_path / "run")
    assert "Training rows whose text may be wrong" in (tmp_path / "run/report.html").read_text()


def test_a_number_in_digits_and_a_joined_word_are_no_wrong_labels():
    number = suspect("it was in 1984 we think", "it was in nineteen eighty four we think")
    assert number.reason == "words_differ"
    assert number.score < suspect("it was so", "it was not so").score
    assert suspect("to night", "tonight").reason == "agrees"
