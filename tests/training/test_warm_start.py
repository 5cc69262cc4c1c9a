"""`init_from`, and the encoder of a saved model."""

import shutil

import pytest
import tiny_hub
import torch
from small import demo_rows, family_arguments, write_jsonl

import harken

STILL = "optimizer.lr=1e-12"


@pytest.fixture
def start_from(harken_cli, hub, tmp_path):
    """A second run, into `tmp_path`/second, that says nothing about the model's shape."""

    def run(recipe, *overrides):
        shape = ("encoder", "llm=", "model.")
        arguments = [item for item in family_arguments(recipe, hub, tmp_path) if not item.startswith(shape)]
        return harken_cli("train", *arguments, STILL, f"run_dir={tmp_path / 'second'}", *overrides)

    return run


def weights_of(run):
    return {
        name.replace(".base_layer", ""): value for name, value in harken.load(run).model.state_dict().items()
    }


@pytest.mark.parametrize(
    ("recipe", "lora"),
    [
        ("ctc_attention", []),
        ("transducer", []),
        ("slam_asr", ["model.llm.lora.rank=2"]),
        ("finetune_ctc", ["encoder.lora=true"]),
        ("finetune_whisper", ["model.lora.rank=2"]),
    ],
)
def test_a_second_stage_starts_from_every_weight_and_stands_alone(
    train_family, start_from, tmp_path, recipe, lora
):
    train_family(recipe, "optimizer.lr=1e-2")
    first = weights_of(tmp_path / "run")
    outcome = start_from(recipe, f"init_from={tmp_path / 'run'}", *lora)
    assert outcome.status == 0, outcome.err
    assert "Untouched, on dev" in outcome.err
    assert "first stage" not in outcome.err
    shutil.rmtree(tmp_path / "run")
    second = weights_of(tmp_path / "second")
    assert any("lora" in name for name in second) == bool(lora)
    torch.testing.assert_close({name: second[name] for name in first}, first)


def test_a_new_vocabulary_keeps_the_rows_of_shared_tokens(train_family, start_from, tmp_path):
    train_family("ctc_attention")
    write_jsonl(tmp_path / "train.jsonl", [row | {"text": "é " + row["text"][:9]} for row in demo_rows(24)])
    assert "tokens keep their weights" in start_from("ctc_attention", f"init_from={tmp_path / 'run'}").err
    old, new = harken.load(tmp_path / "run"), harken.load(tmp_path / "second")
    shared = sorted(set(old.tokenizer.pieces) & set(new.tokenizer.pieces))
    assert "é" in new.tokenizer.pieces
    for before, after in zip(old.model.vocabulary_layers(), new.model.vocabulary_layers(), strict=True):
        torch.testing.assert_close(
            after.weight[[*map(new.tokenizer.pieces.index, shared), -1]],
            before.weight[[*map(old.tokenizer.pieces.index, shared), -1]],
        )


def test_an_rnnts_blank_is_not_copied_into_a_tdts_durations(train_family, start_from, tmp_path):
    train_family("transducer", "trainer.max_steps=1", "model.durations=[]")
    outcome = start_from("transducer", f"init_from={tmp_path / 'run'}", "model.durations=[0,1]")
    assert (outcome.status, "its joiner.output.bias is" in outcome.err) == (2, True)


def test_a_ctc_model_can_gain_a_decoder_but_not_change_shape(trained, start_from):
    wider = start_from("ctc_conformer", f"init_from={trained}", "encoder.dim=32")
    assert (wider.status, "change the model's shape" in wider.err) == (2, True)
    other = start_from("ctc_lstm", f"init_from={trained}")
    assert (other.status, "has a conformer encoder" in other.err) == (2, True)
    lines = [line.split() for line in start_from("ctc_attention", f"init_from={trained}").err.splitlines()]
    assert {line[0]: line[2] for line in lines if line[-1:] == ["trained"]} == {
        "encoder": "loaded,",
        "head": "loaded,",
        "decoder": "new,",
    }


def test_the_encoder_of_a_saved_model_serves_an_llm(trained, train_family, tmp_path):
    source = shutil.copytree(trained / "model", tmp_path / "source")
    assert train_family("slam_asr", f"encoder={source}").status == 0
    shutil.rmtree(source)
    encoders = (harken.load(run).model.encoder.state_dict() for run in (trained, tmp_path / "run"))
    torch.testing.assert_close(*encoders, rtol=0, atol=0)


def test_a_projector_is_not_carried_over_to_another_llm(train_family, start_from, hub, tmp_path):
    llm, start = shutil.copytree(hub("llama"), tmp_path / "llm"), f"init_from={tmp_path / 'run'}"
    train_family("slam_asr", f"llm={llm}")
    assert "mean nothing beside another" in start_from("slam_asr", start, f"llm={hub('gpt2')}").err
    tiny_hub.save("llama", llm, seed=1)
    assert "no longer those that it names" in start_from("slam_asr", start).err


def test_overrides_beat_what_is_inherited(train_family, start_from, tmp_path):
    train_family("finetune_ctc")
    start_from("finetune_ctc", f"init_from={tmp_path / 'run'}", "tokenizer=bpe", "encoder.spec_augment=null")
    second = harken.load(tmp_path / "second")
    assert (max(map(len, second.tokenizer.pieces)) > 1, second.model.encoder.spec.spec_augment) == (
        True,
        None,
    )


def test_an_encoder_with_adapters_is_frozen_unless_lora_is_asked_for(train_family, tmp_path):
    train_family("finetune_ctc", "encoder.lora=true")
    for settings, state in (([], "loaded, frozen"), (["encoder.lora=true"], "loaded, trained")):
        outcome = train_family(
            "slam_asr",
            f"encoder={tmp_path / 'run'}",
            f"run_dir={tmp_path / state}",
            "model.link=frames",
            *settings,
        )
        assert next(line for line in outcome.err.splitlines() if "encoder LoRA" in line).endswith(state)
