"""Whisper in the runtimes that serve it."""

import sys

import pytest
import torch
import whole_whisper
from tiny_hub import TEXT

from harken.inference.export import whisper, whisper_cpp
from harken.inference.model_folder import SavedModel
from harken.models import Architecture


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A model folder whose adapters change what it writes."""
    folder = tmp_path_factory.mktemp("adapted")
    encoder = {"kind": "pretrained", "source": whole_whisper.save(folder / "base"), "window": "full"}
    model = {"kind": "whisper", "language": "French", "lora": True}
    architecture = Architecture.parse({"encoder": encoder | {"lora": True}, "model": model})
    tokenizer = architecture.model.make_tokenizer(None, architecture.encoder, TEXT)
    saved = SavedModel(architecture, tokenizer, architecture.build(tokenizer))
    for name, weight in saved.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    saved.save(folder / "model")
    return folder / "model"


@pytest.mark.parametrize(
    ("target", "module", "file", "hint"),
    [
        ("ctranslate2", "faster_whisper", "model.bin", 'language="fr"'),
        ("whisper.cpp", "_pywhispercpp", "ggml-model.bin", "-l fr"),
    ],
)
def test_the_runtime_writes_what_the_unmerged_model_would(
    adapted, harken_cli, tmp_path, monkeypatch, target, module, file, hint
):
    pytest.importorskip(module, reason=f"The extra for {target} is not installed")
    check, unmerged = whisper.require_same_choices, SavedModel.load(adapted).model
    monkeypatch.setattr(whisper, "require_same_choices", lambda _, *rest: check(unmerged, *rest))
    outcome = harken_cli("export", adapted, tmp_path / "out", "--to", target)
    assert outcome.status == 0, outcome.err
    assert "of 72 tokens" in " ".join(outcome.err.split())
    assert hint in " ".join(outcome.err.split())
    assert (tmp_path / "out" / file).is_file()
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_a_file_with_two_weights_exchanged_is_not_kept(adapted, harken_cli, tmp_path, monkeypatch):
    pytest.importorskip("_pywhispercpp", reason="The whisper-cpp extra is not installed")
    monkeypatch.setitem(whisper_cpp._OPENAI_NAMES, "q_proj", "value")
    monkeypatch.setitem(whisper_cpp._OPENAI_NAMES, "v_proj", "query")
    outcome = harken_cli("export", adapted, tmp_path / "out", "--to", "whisper.cpp")
    assert "chose as the original does for only" in outcome.err
    assert not list(tmp_path.iterdir())


def test_what_a_runtime_cannot_take_is_refused(hub, harken_cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "faster_whisper", None)
    for model, target, cause in [
        (hub("wav2vec2"), "ctranslate2", "this is a ctc model"),
        (hub("whisper"), "whisper.cpp", "only OpenAI's vocabularies"),
        (hub("whisper"), "ctranslate2", "pip install '.[ctranslate2]'"),
    ]:
        outcome = harken_cli("export", model, tmp_path / "out", "--to", target)
        assert outcome.status == 2
        assert cause in outcome.err
        assert not list(tmp_path.iterdir())
