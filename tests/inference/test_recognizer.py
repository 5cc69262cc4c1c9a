import itertools
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import soundfile
import soxr
import torch
from small import demo_rows

import harken


@pytest.fixture(scope="module")
def recognizer(trained):
    return harken.load(trained)


def test_arrays_and_tensors_give_the_text_of_the_file(recognizer, tmp_path):
    samples, rate = soundfile.read(demo_rows(1)[0]["audio_filepath"], dtype="float32")
    pcm = (soxr.resample(samples, rate, 8000) * 20000).astype(np.int16)
    soundfile.write(tmp_path / "a.wav", pcm, 8000)
    floats = pcm / 32768
    forms = [tmp_path / "a.wav", pcm, floats, torch.tensor(floats)[None], np.stack([floats, floats], 1)]
    texts = {result.text for result in recognizer.transcribe(forms, sample_rate=8000)}
    assert texts == {recognizer.transcribe(str(tmp_path / "a.wav"))[0].text} != {""}


def test_the_batch_size_changes_neither_text_nor_order(recognizer):
    paths = [row["audio_filepath"] for row in demo_rows(12)]
    alone, together = (recognizer.transcribe(paths, batch_seconds=seconds) for seconds in (0.5, 120))
    assert [result.text for result in alone] == [result.text for result in together]
    assert recognizer.transcribe([]) == []


def test_a_stream_refuses_too_few_languages_and_takes_an_endless_supply(recognizer):
    clips = [np.zeros(8000, np.float32)] * 3
    assert len(list(recognizer.stream(clips, 60, itertools.repeat(None)))) == 3
    with pytest.raises(harken.HarkenError, match=r"languages ends before clips\[2\]"):
        list(recognizer.stream(clips, 60, [None, None]))


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (np.zeros(900), None, "give its rate"),
        (np.full(900, np.nan), 8000, r"audio\[0\] holds NaN"),
        (np.zeros((40, 900)), 8000, "has the shape"),
        (7, 8000, "is a int"),
        ("nowhere.wav", None, "nowhere.wav"),
    ],
)
def test_bad_audio_is_refused_by_name(recognizer, audio, rate, message):
    with pytest.raises(harken.HarkenError, match=message):
        recognizer.transcribe([audio], sample_rate=rate)


def test_a_model_folder_is_plain_data_that_can_move(trained, recognizer, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "moved")
    assert {file.suffix for file in folder.iterdir()} <= {".json", ".safetensors", ".model"}
    path = demo_rows(1)[0]["audio_filepath"]
    assert harken.load(folder).transcribe([path]) == recognizer.transcribe([path])


def test_a_damaged_or_newer_model_folder_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "copy")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["renamed"] = weights.pop("head.bias")
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(harken.HarkenError, match=r"head\.bias"):
        harken.load(folder)
    (folder / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(harken.HarkenError, match="Upgrade Harken"):
        harken.load(folder)
    with pytest.raises(harken.HarkenError, match=r"holds no model\.json"):
        harken.load(tmp_path)
