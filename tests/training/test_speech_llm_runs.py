"""Fine-tuning Qwen3-ASR and Granite Speech through the real commands."""

import json
import shutil

import pytest
import safetensors.torch
import soundfile
import tiny_hub
import torch
import transformers as hf
from small import babble, demo_rows, family_arguments, final_weights, read_jsonl, write_jsonl

import harken
from harken.config.composition import compose_recipe
from harken.models.speech_llm import SpeechLlmModel
from harken.training.module import SpeechModule

QWEN, GRANITE = "qwen3-asr", "granite-speech"


@pytest.fixture
def tune(harken_cli, hub, tmp_path, monkeypatch):
    """On few rows and with a low cap, since a random model writes until it is stopped."""
    monkeypatch.setattr("harken.models.base._LEAST_RATE", 0.1)
    for split, count in (("train", 8), ("dev", 2), ("test", 2)):
        write_jsonl(tmp_path / f"{split}.jsonl", [row | {"text": "on"} for row in demo_rows(count, split)])
    common = family_arguments("finetune_speech_llm", hub, tmp_path, "model.language=null")

    def run(source, *overrides):
        arguments = [item for item in common if not item.startswith("model.source")]
        return harken_cli("train", *arguments, *([f"model.source={source}"] if source else []), *overrides)

    return run


def test_a_broken_run_resumes_exactly_and_evaluate_agrees(tune, harken_cli, hub, tmp_path, monkeypatch):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    settings = hub(GRANITE), "checkpoint.every_steps=1", "model.lora.dropout=0.1", "optimizer.lr=1e-3"
    assert tune(*settings, f"run_dir={unbroken}").status == 0
    training_step = SpeechModule.training_step
    with monkeypatch.context() as patch:
        patch.setattr(
            SpeechModule, "training_step", lambda *a: training_step(*a) if a[0].steps_done < 3 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            tune(*settings)
    assert "Resuming from step 3" in tune(*settings).err
    torch.testing.assert_close(final_weights(run), final_weights(unbroken), rtol=0, atol=0)
    results = json.loads((run / "results.json").read_text())
    score = json.loads(harken_cli("evaluate", run, tmp_path / "test.jsonl", "--json").out)
    assert score | {"sets": {"test": score}} == results["test"]
    assert results["untouched_dev"]["utterances"] == 2


@pytest.mark.parametrize(
    ("family", "setting"), [(QWEN, "model.language=cy"), (GRANITE, "model.prompt=Write it all.")]
)
def test_the_export_writes_the_same_text_in_transformers(tune, harken_cli, hub, family, setting, tmp_path):
    run, out, clip = tmp_path / "run", tmp_path / "out", babble(1)
    in_bf16 = "trainer.precision=bf16-mixed", "trainer.max_steps=2"
    outcome = tune(hub(family), setting, "encoder.lora=true", "optimizer.lr=1e-2", *in_bf16)
    assert outcome.status == 0, outcome.err
    outcome = harken_cli("export", run, out, "--to", "transformers")
    assert outcome.status == 0, outcome.err
    assert not list(out.glob("adapter*"))
    network, report = hf.AutoModelForMultimodalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    processor, settings = hf.AutoProcessor.from_pretrained(out), network.config.harken
    chat = settings["template"].format(audio=processor.audio_token, prompt=settings["prompt"] or "")
    chat += "language Welsh<asr_text>" * (family == QWEN)
    inputs = processor(text=chat, audio=clip, return_tensors="pt")
    written = network.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    texts = []
    for recognizer in map(harken.load, (run, out, hub(family))):
        recognizer.model.cap.tokens_per_second.fill_(0)
        texts.append(recognizer.transcribe(clip, sample_rate=16000)[0].text)
    assert texts[0] == texts[1] != texts[2]
    assert texts[0] == recognizer.tokenizer.decode(written.tolist())


def test_a_run_stores_no_base_weights_goes_on_and_notices_any_change(tune, hub, tmp_path):
    source, run = shutil.copytree(hub(QWEN), tmp_path / "a, b"), tmp_path / "run"
    outcome = tune(source, "model.lora.rank=2", "trainer.max_steps=1")
    assert "Some training rows name no language" in outcome.err
    weights = safetensors.torch.load_file(run / "model/model.safetensors")
    stored = {name.partition(".")[0] for name in [*weights, *final_weights(run)] if ".lora_" not in name}
    assert stored == {"projector", "cap", "window_seconds"}

    outcome = tune(None, f"init_from={run}", f"run_dir={tmp_path / 'later'}", "trainer.max_steps=1")
    assert outcome.status == 0, outcome.err
    assert final_weights(tmp_path / "later").keys() == final_weights(run).keys()

    shutil.copytree(run / "model", tmp_path / "renamed")
    weights["projector.first.bias"] = weights.pop("projector.linear_1.bias")
    safetensors.torch.save_file(weights, tmp_path / "renamed/model.safetensors")
    with pytest.raises(harken.HarkenError, match="missing or unexpected"):
        harken.load(tmp_path / "renamed")
    tiny_hub.save(QWEN, source, seed=1)
    with pytest.raises(harken.HarkenError, match="not those that the model was trained with"):
        harken.load(run)


def test_rows_bring_their_prompts_and_what_is_too_long_is_left_out_and_scored(
    tune, hub, tmp_path, monkeypatch
):
    soundfile.write(tmp_path / "long.wav", babble(35), 16000)
    rows = [row | {"text": "on", "prompt": "Learn.", "language": "fr"} for row in demo_rows(8)]
    write_jsonl(tmp_path / "train.jsonl", [*rows[1:], rows[0] | {"id": "wordy", "text": "~" * 620}])
    write_jsonl(tmp_path / "test.jsonl", [{"audio_filepath": "long.wav", "text": "on", "prompt": "Test."}])
    seen, request = set(), SpeechLlmModel.request
    monkeypatch.setattr(SpeechLlmModel, "request", lambda *given: seen.add(given[2]) or request(*given))
    outcome = tune(hub(QWEN), "data.max_lost_share=0.9", "trainer.max_steps=1")
    assert outcome.status == 0, outcome.err
    left_out = read_jsonl(tmp_path / "run/left_out.jsonl")
    assert [(row["id"], row["reason"]) for row in left_out] == [("wordy", "beyond_context")]
    assert json.loads((tmp_path / "run/results.json").read_text())["test"]["utterances"] == 1
    assert seen == {"Learn.", "Test.", ""}
    assert harken.load(tmp_path / "run").transcribe(babble(1), sample_rate=16000)[0].language == "fr"


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_rows_prompt_that_does_not_fit_is_named_before_step_one(tune, hub, tmp_path, split):
    rows = read_jsonl(file := tmp_path / f"{split}.jsonl")
    write_jsonl(file, [rows[0], rows[1] | {"prompt": "~" * 600}, *rows[2:]])
    outcome = tune(hub(QWEN))
    assert (outcome.status, "Step" in outcome.err) == (2, False)
    assert f"{split}.jsonl:2: With its prompt, this row exceeds" in outcome.err


@pytest.mark.parametrize(
    ("source", "override", "message"),
    [
        ("whisper", "seed=1", "Name a speech LLM of one of these sorts: granite_speech"),
        (QWEN, "encoder={whisper}", "needs its own encoder"),
        (QWEN, "validation.search.language=cy", "has no language 'cy'"),
        (GRANITE, "model.language=en", "is never told the language"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tune, hub, source, override, message):
    outcome = tune(hub(source), override.replace("{whisper}", hub("whisper")))
    assert (outcome.status, "Step" in outcome.err) == (2, False)
    assert message in outcome.err


@pytest.mark.parametrize(
    ("overrides", "source", "has_lora"),
    [
        ([], "Qwen/Qwen3-ASR-0.6B-hf", True),
        (["size=medium", "model.lora=false"], "Qwen/Qwen3-ASR-1.7B-hf", False),
        (["model.source=some/one", "model.revision=abc"], "some/one", True),
        (["encoder=some/one"], "some/one", True),
    ],
)
def test_one_name_gives_the_encoder_and_the_llm(overrides, source, has_lora):
    experiment = compose_recipe(["recipe=finetune_speech_llm", *overrides]).resolve()
    encoder, model = experiment.encoder, experiment.model
    assert (encoder.source, model.source, bool(model.lora)) == (source, source, has_lora)
    assert encoder.revision == model.revision


def test_a_resumed_run_keeps_its_chat_when_the_template_would_give_another(hub, tmp_path):
    source = shutil.copytree(hub(GRANITE), tmp_path / "model")
    asked = compose_recipe(["recipe=finetune_speech_llm", f"model.source={source}"]).resolve()
    first = asked.pinned(None)
    (source / "chat_template.jinja").write_text("Today is another day. {{ messages[0].content }}")
    assert asked.pinned(first).model.template == first.model.template != asked.pinned(None).model.template
