"""Audio with no text: a teacher's labels, the model's own, and replay."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from small import batch_for, demo_rows, final_weights, read_jsonl, small_model, write_jsonl
from tones import reader, speech

import harken
from harken.data.audit import audit
from harken.data.reading import ReadOptions
from harken.inference.recognizer import Recognizer
from harken.training import labelling, module
from harken.training.labelling import Labelling
from harken.training.self_training import self_labelled


@pytest.fixture
def tones(monkeypatch):
    monkeypatch.setattr(Recognizer, "load", lambda *_, **search: reader(**search))


def untranscribed(folder, count=12):
    rows = demo_rows(48)[1::2][:count]  # Between the rows of the small training set.
    return write_jsonl(folder / "audio.jsonl", [{"audio_filepath": row["audio_filepath"]} for row in rows])


def results_of(run):
    return json.loads((run / "results.json").read_text())


def test_a_long_recording_becomes_rows_that_train_and_hold_every_word(harken_cli, tones, tmp_path):
    samples, words = speech(200)
    gap = np.zeros(5 * 16000, np.float32)
    soundfile.write(tmp_path / "talk.wav", np.concatenate([samples, gap, samples]), 16000)
    assert harken_cli("transcribe", "m", tmp_path / "talk.wav", "--out", tmp_path / "out.jsonl").status == 0
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert len(rows) > 4
    assert max(row["duration"] for row in rows) <= 20
    assert " ".join(row["text"] for row in rows).split() == 2 * [word for word, _, _ in words]
    assert {row["labelled_by"] for row in rows} == {"model"}
    assert json.loads(harken_cli("check", tmp_path / "out.jsonl", "--json").out)["problems"] == []


def test_labelling_resumes_and_devices_share_it(tones, tmp_path, monkeypatch):
    (tmp_path / "audio").mkdir()
    for count in range(3, 10):
        soundfile.write(tmp_path / f"audio/{count}.wav", speech(count)[0], 16000)
    soundfile.write(tmp_path / "audio/silent.wav", np.zeros(16000), 16000)
    (tmp_path / "audio/broken.wav").write_bytes(b"RIFF")
    monkeypatch.setattr(labelling, "_PART_ROWS", 2)
    job, write, written = (
        Labelling("unlabelled", [tmp_path / "audio"], ReadOptions(), 0.2, "m"),
        Labelling._write_part,
        [],
    )

    def write_or_die(self, teacher, pieces, file, advance):
        written.append(file.name)
        if len(written) == 2:
            raise KeyboardInterrupt
        write(self, teacher, pieces, file, advance)

    monkeypatch.setattr(Labelling, "_write_part", write_or_die)
    with pytest.raises(KeyboardInterrupt):
        job.manifest(tmp_path, ["cpu"], resumes=False)
    manifest = job.manifest(tmp_path, ["cpu", "cpu"], resumes=False)
    assert len(written) == len(set(written)) + 1 > 3  # Only the interrupted part is made again.
    texts = [" ".join(word for word, _, _ in speech(count)[1]) for count in range(3, 10)]
    assert [row["text"] for row in read_jsonl(manifest)] == texts
    assert [row["id"] for row in read_jsonl(manifest.with_name("rejected.jsonl"))] == ["silent"]
    with pytest.raises(harken.HarkenError, match=r"(?s)1 of the 9 clips.*broken\.wav.*max_lost_share"):
        replace(job, max_lost_share=0.1).manifest(tmp_path, ["cpu"], resumes=False)
    count = len(written)
    soundfile.write(tmp_path / "audio/10.wav", speech(10)[0], 16000)
    assert len(read_jsonl(replace(job, min_confidence=0.1).manifest(tmp_path, ["cpu"], resumes=False))) == 8
    assert len(written) == count + 1


def test_corpora_with_the_same_ids_and_a_remap_give_rows_that_train(tones, tmp_path):
    (tmp_path / "v2").mkdir()
    for count in (3, 4):
        soundfile.write(tmp_path / f"v2/{count}.wav", speech(count)[0], 16000)
        write_jsonl(tmp_path / f"{count}.jsonl", [{"id": "a", "audio": f"{tmp_path}/{count}.wav"}])
    options = ReadOptions(remap=f"{tmp_path}={tmp_path}/v2")
    job = Labelling("unlabelled", sorted(tmp_path.glob("*.jsonl")), options, 0.0, "m")
    manifest = job.manifest(tmp_path / "v2", ["cpu"], resumes=False)
    assert len(audit(manifest, job.options_for(manifest)).corpus) == 2


@pytest.mark.parametrize("has_teacher", [False, True])
def test_no_stretch_of_a_scored_recording_is_trained_on(trained, tmp_path, has_teacher):
    rows = demo_rows(48)[1::2]
    soundfile.write(
        tmp_path / "talk.wav", np.concatenate([soundfile.read(it["audio_filepath"])[0] for it in rows]), 16000
    )
    dev = [{"audio_filepath": str(tmp_path / "talk.wav"), "offset": 1.0, "duration": 1.0, "text": "a"}]
    settings = {"data.unlabelled": str(tmp_path / "*.wav"), "data.min_confidence": 0, "data.limit": 4}
    settings |= {"teacher": str(trained)} if has_teacher else {}
    _, data = harken.build("ctc_conformer", train=demo_rows(48)[::8], dev=dev, overrides=settings)
    loader = data.prepared.loader if has_teacher else data.prepared.streams[0].loader
    offsets = [row.source.offset for row in loader.clips.corpus if row.source.path.endswith("talk.wav")]
    assert min(offsets) >= 2


def test_a_folder_of_the_users_is_not_taken_for_labels(tmp_path):
    manifest = untranscribed(tmp_path / "unlabelled")
    with pytest.raises(harken.HarkenError, match="did not write it"):
        Labelling("unlabelled", [manifest], ReadOptions(), 0.1).manifest(tmp_path, ["cpu"], resumes=False)
    assert manifest.exists()


def test_a_teachers_rows_train_and_never_enter_the_dev_set(train, harken_cli, trained, tmp_path):
    taught = f"data.unlabelled={untranscribed(tmp_path)}", f"teacher={trained}", "data.min_confidence=0"
    outcome = train(*taught, "data.dev=null", "data.dev_share=0.3")
    assert "train model-labelled: 12 utterances" in outcome.err
    assert list(results_of(tmp_path / "run")["dev"]["sets"]) == ["train"]
    labels = tmp_path / "run/labels/unlabelled/labelled.jsonl"
    for refused in (
        harken_cli("evaluate", trained, labels),
        train(f"data.dev={labels}", f"run_dir={tmp_path}/b"),
    ):
        assert "are model-labelled" in refused.err


def test_a_teacher_alone_needs_no_text_at_all(train, trained, tmp_path):
    taught = f"data.unlabelled={untranscribed(tmp_path)}", f"teacher={trained}", "data.min_confidence=0"
    arguments = *taught, "data.train=null", "data.dev=null", "data.test=null"
    outcome = train(*arguments)
    assert "demo" not in outcome.err.replace(str(trained), "")
    assert "No score" in outcome.out
    assert train(*arguments, "trainer.max_steps=6").status == 0
    assert results_of(tmp_path / "run")["best_step"] == 6


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        (["teacher=m"], "Set data.unlabelled"),
        (["data.unlabelled={audio}", "data.train=null"], "Set teacher=MODEL"),
        (["data.unlabelled={audio}", "teacher=nowhere"], "nowhere does not exist"),
        (["data.unlabelled={dev}"], "is in the dev or test set"),
        (["run_dir=s3://bucket/run"], "does not write to s3:// URLs"),
        (["data.replay={audio}"], "starts from nothing"),
    ],
)
def test_what_cannot_work_names_its_remedy(train, tmp_path, settings, remedy):
    paths = {"audio": untranscribed(tmp_path), "dev": tmp_path / "dev.jsonl"}
    outcome = train(*(setting.format(**paths) for setting in settings))
    assert outcome.status == 2
    assert remedy in outcome.err


@torch.no_grad()
def test_a_models_own_labels_are_its_greedy_text_above_a_confidence():
    model = small_model().eval()
    batch = batch_for(model, [16000, 10, 8000], [[], [], []])
    labelled = self_labelled(model, batch, 0.0)
    assert labelled.ids == ["utt-0", "utt-2"]
    assert [tuple(row.tolist()) for row in labelled.targets.rows()] == [
        found.tokens for found in model.decode(batch.inputs.select([0, 2]))
    ]
    assert self_labelled(model, batch, 0.99) is None


def test_self_training_starts_late_and_resumes_exactly(train, tmp_path, monkeypatch):
    settings = (
        f"data.unlabelled={untranscribed(tmp_path)}",
        "data.min_confidence=0",
        "checkpoint.every_steps=1",
    )
    calls, label = [], module.self_labelled

    def label_or_die(*arguments):
        calls.append(label(*arguments))
        if len(calls) == 5:
            raise harken.HarkenError("Killed.")
        return calls[-1]

    monkeypatch.setattr(module, "self_labelled", label_or_die)
    assert train(*settings, f"run_dir={tmp_path / 'whole'}").status == 0
    assert len(calls) == 3
    assert all(calls)
    assert train(*settings).status == 2
    assert "Resuming from step 2" in train(*settings).err
    torch.testing.assert_close(
        final_weights(tmp_path / "run"), final_weights(tmp_path / "whole"), atol=0, rtol=0
    )


def test_a_lost_unlabelled_clip_leaves_the_plan_as_it_was(train, tmp_path):
    (tmp_path / "raw").mkdir()
    for at, row in enumerate(demo_rows(48)[1::2]):
        shutil.copy(row["audio_filepath"], tmp_path / f"raw/{at}{Path(row['audio_filepath']).suffix}")
    settings = f"data.unlabelled={tmp_path / 'raw'}", "data.min_confidence=1"
    assert "unlabelled: 24 clips" in train(*settings).err
    with (tmp_path / "run/metrics.csv").open() as table:
        assert {row["self_labelled_share"] for row in csv.DictReader(table)} - {""} == {"0"}
    next((tmp_path / "raw").iterdir()).unlink()
    assert "unlabelled: 24 clips" in train(*settings, "trainer.max_steps=6").err


def test_replay_trains_on_the_untouched_models_own_text(train_family, hub, tmp_path, monkeypatch):
    audio, seen, forward = untranscribed(tmp_path, 6), {}, harken.models.ctc.CtcModel.forward

    def recording(self, batch):
        seen.update(zip(batch.ids, batch.targets.rows(), strict=True))
        return forward(self, batch)

    monkeypatch.setattr(harken.models.ctc.CtcModel, "forward", recording)
    outcome = train_family(
        "finetune_ctc", f"data.replay={audio}", "augment.speeds=[1]", "trainer.max_steps=6"
    )
    assert outcome.status == 0, outcome.err
    tokenizer, untouched = harken.load(tmp_path / "run").tokenizer, harken.load(hub("wav2vec2"))
    replayed = [row for row in read_jsonl(tmp_path / "run/labels/replay/labelled.jsonl") if row["id"] in seen]
    assert len(replayed) > 2
    for row in replayed:
        (expected,) = untouched.transcribe(row["audio_filepath"])
        assert tokenizer.decode(seen[row["id"]].tolist()) == expected.text.lower()


def test_whisper_replays_in_joined_windows_what_it_wrote_for_the_runs_task(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("harken.training.corpora._CLIP_SECONDS", 1.0)
    monkeypatch.setattr(Labelling, "_objection", lambda *_: None)  # A random Whisper loops.
    settings = {"encoder": hub("whisper"), "model.language": "fr", "model.task": "translate"}
    settings |= {"data.replay": str(untranscribed(tmp_path)), "batch.seconds": 8, "trainer.max_steps": 2}
    module, _ = harken.build("finetune_whisper", train=demo_rows(48)[::8], overrides=settings)
    ((replay,), untouched) = module.prepared.streams, harken.load(hub("whisper"), task="translate")
    corpus = replay.loader.clips.corpus
    assert 8 <= corpus.seconds.sum() < 8 + corpus.seconds.max()  # What two steps replay.
    assert corpus[0].text == untouched.transcribe(corpus[0].source.path)[0].text
    assert replay.loader.joined_seconds.max() < 30


def test_a_model_that_training_made_worse_is_not_the_result(train, harken_cli, trained, tmp_path):
    for split, count in (("dev", 4), ("test", 3)):  # The untouched model is right about every word.
        rows, heard = demo_rows(count, split), harken.load(trained).transcribe
        write_jsonl(
            tmp_path / f"{split}.jsonl",
            [row | {"text": heard(row["audio_filepath"])[0].text} for row in rows],
        )
    outcome, run = train(f"init_from={trained}", "optimizer.lr=0.1"), tmp_path / "run"
    assert "No checkpoint beats the untouched model" in outcome.err
    results = results_of(run)
    assert results["best_step"] == 0
    assert results["test"] == results["untouched_test"]
    assert results["dev"]["wer"] == 0
    assert harken.evaluate(run, tmp_path / "dev.jsonl").wer == 0
    assert harken.evaluate(run / "trained_model", tmp_path / "dev.jsonl").wer > 0
    assert "Before and after training" in (run / "report.html").read_text()
