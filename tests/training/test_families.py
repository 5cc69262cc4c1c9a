"""Every model family through the real command."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import soundfile
import tiny_hub
import torch
import transformers as hf
from small import babble, demo_rows, final_weights, read_jsonl, write_jsonl

import harken
from harken.audio.reading import read_clip
from harken.config.auto import CorpusFacts
from harken.config.composition import compose_recipe
from harken.data.loading.clips import InputFormat, file_source
from harken.training.callbacks.preflight import _worst_batches
from harken.training.callbacks.validation import Validation
from harken.training.module import SpeechModule

FAMILIES = [
    "ctc_attention",
    "transducer",
    "slam_asr",
    "slam_with_head",
    "finetune_ctc",
    "finetune_transducer",
    "finetune_whisper",
]


def results_of(run):
    return json.loads((run / "results.json").read_text())


@pytest.mark.parametrize("recipe", FAMILIES)
def test_a_broken_run_resumes_exactly_and_evaluate_agrees(
    train_family, harken_cli, recipe, tmp_path, monkeypatch
):
    run, unbroken, settings = tmp_path / "run", tmp_path / "unbroken", ["checkpoint.every_steps=1"]
    assert train_family(recipe, *settings, f"run_dir={unbroken}").status == 0
    training_step = SpeechModule.training_step
    with monkeypatch.context() as patch:
        patch.setattr(
            SpeechModule, "training_step", lambda *a: training_step(*a) if a[0].steps_done < 3 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            train_family(recipe, *settings)
    assert "Resuming from step 3" in train_family(recipe, *settings).err
    torch.testing.assert_close(final_weights(run), final_weights(unbroken), rtol=0, atol=0)
    score = json.loads(harken_cli("evaluate", run, tmp_path / "test.jsonl", "--json").out)
    assert score | {"sets": {"test": score}} == results_of(run)["test"]


@pytest.mark.parametrize("recipe", FAMILIES)
def test_it_trains_in_bf16(train_family, recipe, tmp_path):
    assert train_family(recipe, "trainer.precision=bf16-mixed", "trainer.max_steps=2").status == 0
    assert results_of(tmp_path / "run")["skipped_steps"] == 0
    assert harken.load(tmp_path / "run").transcribe(demo_rows(1)[0]["audio_filepath"])


def test_a_row_whose_lattice_is_huge_is_tried_before_step_one_and_trains_alone():
    rows = demo_rows(24)
    rows[5] |= {"id": "wordy", "text": "to be " * 50}
    overrides = {"model.ctc_weight": 0, "tokenizer": "character", "encoder.num_layers": 1}
    overrides |= {"batch.seconds": 60, "batch.device_seconds": 40}
    prepared = harken.build("transducer", train=rows, dev=demo_rows(1, "dev"), overrides=overrides)[
        0
    ].prepared
    first, second, *_ = prepared.loader[0].batches
    assert first.ids == ["wordy"]
    assert len(second.ids) > 5
    assert ["wordy"] in [batch.ids for batch in _worst_batches(prepared.loader, prepared.num_tokens, 1)]


@pytest.mark.parametrize(("recipe", "more"), [("slam_asr", set()), ("slam_with_head", {"link", "llm"})])
def test_a_projector_run_stores_no_base_weights_and_notices_any_change(
    train_family, harken_cli, hub, tmp_path, recipe, more
):
    llm, run = shutil.copytree(hub("llama"), tmp_path / "llm"), tmp_path / "run"
    assert "llm" in train_family(recipe, f"llm={llm}").err.partition("loaded, frozen")[2]
    weights = safetensors.torch.load_file(run / "model/model.safetensors")
    stored = {name.partition(".")[0] for name in [*weights, *final_weights(run)]}
    assert stored == {"projector", "alignment", "cap", "frame_norm", "window_seconds"} | more
    assert all("lora_" in name for name in weights if name.startswith("llm"))

    shutil.copytree(run / "model", tmp_path / "renamed")
    weights["projector.first.bias"] = weights.pop("projector.input.bias")
    safetensors.torch.save_file(weights, tmp_path / "renamed/model.safetensors")
    with pytest.raises(harken.HarkenError, match=r"missing or unexpected, such as projector\.input\.bias"):
        harken.load(tmp_path / "renamed")

    tiny_hub.save("llama", llm, seed=1)
    with pytest.raises(harken.HarkenError, match="not those that the model was trained with"):
        harken.load(run)
    resumed = train_family(recipe, f"llm={llm}", "trainer.max_steps=6")
    assert (resumed.status, "frozen weights are not those" in resumed.err) == (2, True)


def test_extending_a_run_does_not_bring_back_its_first_stage(train_family):
    assert "The first 2 steps are" in train_family("slam_asr", "schedule.first_stage_share=0.5").err
    assert (
        "The first 2 steps are"
        in train_family("slam_asr", "schedule.first_stage_share=0.5", "trainer.max_steps=12").err
    )


def test_lower_case_text_keeps_an_upper_case_head_and_its_untouched_score(
    train_family, harken_cli, hub, tmp_path
):
    outcome, run = train_family("finetune_ctc"), tmp_path / "run"
    assert outcome.err.index("Untouched, on dev") < outcome.err.index("Step ")
    assert "new," not in outcome.err
    assert set("abc' ") < set(harken.load(run).tokenizer.pieces)
    untouched = json.loads(harken_cli("evaluate", hub("wav2vec2"), tmp_path / "dev.jsonl", "--json").out)
    assert results_of(run)["untouched_dev"]["words"] == untouched["words"]
    assert not any("feature_extractor" in name for name in final_weights(run))


def test_a_new_script_gets_a_new_head_that_keeps_the_shared_rows(train_family, hub, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [row | {"text": "да e"} for row in demo_rows(24)])
    refused = train_family("finetune_ctc", "model.head=keep")
    assert refused.status == 2
    assert "CYRILLIC SMALL LETTER DE" in refused.err
    assert "model.head=new" in refused.err
    outcome = train_family("finetune_ctc", "optimizer.lr=1e-12")
    assert "new head" in outcome.err
    assert "Untouched" not in outcome.err
    recognizer, old = (
        harken.load(tmp_path / "run"),
        hf.AutoModelForCTC.from_pretrained(hub("wav2vec2")).lm_head,
    )
    assert recognizer.tokenizer.pieces == [" ", "e", "а", "д"]
    torch.testing.assert_close(recognizer.model.head.weight[[0, 1, 4]], old.weight[[4, 5, 0]])


def test_the_head_starts_alone_and_has_its_own_rate(train_family, monkeypatch):
    seen, before_step = [], SpeechModule.on_before_optimizer_step

    def note(self, optimizer):
        before_step(self, optimizer)
        seen.append(
            {
                round(g["lr"] / self.report.lr)
                for g in optimizer.param_groups
                if g["params"][0].grad is not None
            }
        )

    monkeypatch.setattr(SpeechModule, "on_before_optimizer_step", note)
    train_family("finetune_ctc", "schedule.first_stage_steps=2", "optimizer.lr_factors.head=7")
    assert seen == [{7}, {7}, {1, 7}, {1, 7}]


@pytest.mark.parametrize("batch_seconds", [1, 100])
def test_a_hub_ctc_model_writes_what_transformers_writes(harken_cli, hub, batch_seconds):
    files = [row["audio_filepath"] for row in demo_rows(5)]
    network, processor = (
        c.from_pretrained(hub("wav2vec2")) for c in (hf.AutoModelForCTC, hf.Wav2Vec2Processor)
    )
    lines = harken_cli("transcribe", hub("wav2vec2"), *files, "--json", "--batch-seconds", batch_seconds).out
    for file, line in zip(files, lines.splitlines(), strict=True):
        clip = InputFormat(16000).convert(*read_clip(file_source(Path(file))), name=file)
        logits = network(**processor(clip, sampling_rate=16000, return_tensors="pt")).logits
        assert json.loads(line)["text"].split() == processor.batch_decode(logits.argmax(-1))[0].split()


def test_whisper_leaves_out_what_is_too_long_and_still_scores_it(train_family, tmp_path):
    def clip(name, seconds, text="on"):
        soundfile.write(tmp_path / f"{name}.wav", babble(seconds), 16000)
        return {"id": name, "audio_filepath": f"{name}.wav", "text": text}

    long_rows = [clip("long", 31), clip("slowed", 28), clip("wordy", 20, "~" * 450)]
    write_jsonl(tmp_path / "train.jsonl", [*demo_rows(24), *long_rows])
    write_jsonl(tmp_path / "test.jsonl", [clip("test", 32)])
    assert train_family("finetune_whisper", "data.max_lost_share=0.9", "model.lora=true").status == 0
    left_out = {row["id"]: row["reason"] for row in read_jsonl(tmp_path / "run/left_out.jsonl")}
    assert left_out == {"long": "too_long", "slowed": "too_long", "wordy": "text_too_long"}
    test = results_of(tmp_path / "run")["test"]
    assert (test["utterances"], test["flagged"]["capped"]) == (1, 1)
    assert {"encoder", "decoder"} == {
        name.split(".")[0] for name in final_weights(tmp_path / "run") if "lora" in name
    }


def test_whisper_takes_each_rows_language_and_refuses_an_unknown_one_before_step_one(train_family, tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [row | {"language": "tlh"} for row in demo_rows(2, "test")])
    refused = train_family("finetune_whisper")
    assert (refused.status, "no language 'tlh'" in refused.err, "Step" in refused.err) == (2, True, False)
    assert train_family("finetune_whisper", "model.stand_in_language=de").status == 0


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("finetune_whisper", "encoder={wav2vec2}", "needs its own encoder"),
        ("slam_asr", "llm={wav2vec2}", "Name another model"),
        ("slam_asr", "validation.search.beam=0", "greater than 0"),
        ("finetune_ctc", "validation.search.lm_weight=2", "needs 'lm'"),
        ("ctc_conformer", "encoder.frozen=true", "start at random and never train"),
        ("slam_asr", "tokenizer=bpe", "its own tokenizer"),
        ("slam_asr", "llm=/no/such/folder", "is not a folder"),
        ("slam_asr", "model.prompt.template=Say it", "must hold {audio}"),
        ("finetune_ctc", "optimizer.lr_factors.haed=2", "Did you mean 'head'"),
        ("finetune_ctc", "validation.search.language=en", "means nothing to this model"),
        ("ctc_attention", "schedule.first_stage_share=0.2", "has no first stage"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused_before_training(train_family, hub, recipe, override, message):
    outcome = train_family(recipe, override.replace("{wav2vec2}", hub("wav2vec2")))
    assert (outcome.status, "Step" in outcome.err) == (2, False)
    assert message in outcome.err


def test_a_resumed_run_keeps_its_prompt_when_the_template_would_give_another(train_family, hub, tmp_path):
    llm = shutil.copytree(hub("llama"), tmp_path / "llm")
    settings = f"llm={llm}", "model.prompt.chat=true"
    train_family("slam_asr", *settings)
    prompt = harken.load(tmp_path / "run").model.prompt
    (llm / "chat_template.jinja").write_text("Today is another day. {{ messages[0].content }}")
    assert "Resuming from step 4" in train_family("slam_asr", *settings, "trainer.max_steps=5").err
    assert harken.load(tmp_path / "run").model.prompt == prompt


def test_a_recipe_for_training_from_scratch_goes_gently_with_a_pretrained_encoder(hub):
    def factors(recipe, encoder):
        return (
            compose_recipe([f"recipe={recipe}", f"encoder={encoder}"])
            .resolve(CorpusFacts())
            .optimizer.lr_factors
        )

    assert factors("ctc_attention", hub("hubert")) == {"encoder": 0.02}
    assert "encoder" not in factors("ctc_attention", "lstm") | factors("finetune_ctc", hub("hubert"))


def test_a_signal_while_the_untouched_model_is_scored_still_ends_in_a_checkpoint(train_family, monkeypatch):
    monkeypatch.setattr(Validation, "on_train_start", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    outcome = train_family("finetune_ctc")
    assert (outcome.status, "saved at step 1" in outcome.err) == (128 + signal.SIGTERM, True)
