"""The baseline recipes: what they build, and that nothing outside their own files can change it."""

import csv
import math
from string import ascii_letters
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
import yaml

import harken
from harken.config.auto import CorpusFacts
from harken.config.composition import compose_recipe
from harken.config.identity import differences
from harken.config.recipes import RecipeIndex
from harken.config.resolution import Recipe
from harken.errors import HarkenError
from harken.models import llm, slam
from harken.pretrained.source import Pretrained

INDEX = RecipeIndex()
BASELINES = [name for name in INDEX.groups["recipe"] if INDEX.baseline(name)]
PUBLISHED_PARAMETERS = {
    "librispeech100_ctc_conformer": 30_500_000,
    "librispeech100_ctc_attention": 34_229_520,
    "librispeech960_ctc_conformer": 30_538_625,
}


def experiment_of(name, *overrides):
    return compose_recipe([f"recipe={name}", *overrides]).resolve(CorpusFacts())


def count_trained(model):
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_owes_nothing_to_the_general_settings_or_to_auto(name):
    own = yaml.safe_load(INDEX.groups["recipe"][name].read_text())
    own["data"]["corpus"] = own.pop("defaults")[0]["override /data"]
    other_rules = {"batch_seconds": [[1, 7]], "epochs": [[1, 7]], "min_steps": 7}
    alone = Recipe(own | {"recipe": name, "auto": other_rules}).resolve(
        CorpusFacts(hours=5000, num_characters=900)
    )
    composed = experiment_of(name)
    assert differences(alone, composed) == {}
    assert (alone.trainer, alone.data.corpus) == (composed.trainer, composed.data.corpus)


@pytest.mark.parametrize("name", PUBLISHED_PARAMETERS)
def test_a_librispeech_model_has_the_published_size(name):
    experiment = experiment_of(name)
    size = experiment.tokenizer.vocab_size
    model = experiment.architecture.build(SimpleNamespace(pieces=[ascii_letters] * size, vocab_size=size))
    assert count_trained(model) == INDEX.baseline(name).parameters
    assert count_trained(model) == pytest.approx(PUBLISHED_PARAMETERS[name], rel=0.005)


def test_librispeech_slam_has_the_published_size_between_weightless_wavlm_and_vicuna(monkeypatch):
    large = {
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
    }
    configs = {
        "microsoft/wavlm-large": hf.WavLMConfig(
            **large, feat_extract_norm="layer", do_stable_layer_norm=True
        ),
        "lmsys/vicuna-7b-v1.5": hf.LlamaConfig(max_position_embeddings=4096),  # The rest are the 7B's.
    }
    small_parts = {
        "AutoFeatureExtractor": hf.Wav2Vec2FeatureExtractor(),
        "AutoTokenizer": SimpleNamespace(unk_token_id=0, encode=lambda *_, **__: []),
    }
    monkeypatch.setattr(Pretrained, "read", lambda self, kind: small_parts.get(kind, configs[self.source]))

    def weightless(self, kind, **_):
        with torch.device("meta"):
            return getattr(hf, kind).from_config(configs[self.source])

    monkeypatch.setattr(Pretrained, "read_model", weightless)
    # These two run the model, which takes weights.
    monkeypatch.setattr(llm.LanguageModel, "require_usable", lambda *_: None)
    monkeypatch.setattr(slam, "check_projector", lambda *_: None)
    name = "librispeech960_slam_asr"
    experiment = experiment_of(name, "model.prompt_tokens={before:[1],after:[3],end:2}")
    model = experiment.architecture.build(None)
    assert count_trained(model) == INDEX.baseline(name).parameters == pytest.approx(18_880_512, rel=0.005)
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(7.07e9, rel=0.01)


@pytest.mark.parametrize("name", PUBLISHED_PARAMETERS)
def test_a_librispeech_recipe_trains_with_a_narrower_model(train, tmp_path, name):
    outcome = train(f"recipe={name}", "model.search.beam=2" if "attention" in name else "seed=1")
    assert outcome.status == 0, outcome.err
    losses = [
        float(row["loss"]) for row in csv.DictReader((tmp_path / "run/metrics.csv").read_text().split())
    ]
    assert len(losses) == 4
    assert all(map(math.isfinite, losses))


def test_an_override_beats_a_baselines_pins_or_is_refused():
    assert (
        experiment_of("librispeech100_ctc_conformer", "data=mini_librispeech").data.corpus
        == "mini_librispeech"
    )
    assert experiment_of("an4_slam_asr", "encoder=openai/whisper-base").encoder.revision is None
    for override in ("optimizer=muon", "tokenizer=character", "encoder=lstm", "size=tiny"):
        with pytest.raises(HarkenError, match=f"{override} would have no effect"):
            experiment_of("librispeech100_ctc_conformer", override)


def test_batch_norm_statistics_are_averaged_with_the_weights(train, tmp_path):
    assert (
        train(
            "encoder.convolution_norm=batch",
            "averaging.share=1",
            "checkpoint.every_steps=1",
            "checkpoint.keep=4",
        ).status
        == 0
    )
    name = "encoder.blocks.0.conv.norm.running_mean"
    steps = [torch.load(file)["state_dict"][name] for file in (tmp_path / "run/checkpoints").iterdir()]
    torch.testing.assert_close(
        harken.load(tmp_path / "run").model.state_dict()[name], torch.stack(steps).mean(0)
    )
