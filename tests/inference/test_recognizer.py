import itertools
import json
import logging
import shutil
import signal
import warnings

import numpy as np
import pytest
import safetensors.torch
import soundfile
import soxr
import torch
import transformers
from small import babble, demo_rows

import harken
from harken.decoding.methods import SEARCHES, Method
from harken.decoding.search import Hypothesis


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


def test_options_given_with_a_call_hold_for_that_call_alone(trained):
    path = demo_rows(1)[0]["audio_filepath"]
    recognizer = harken.load(trained, nbest=2, hotwords=["left"], hotword_weight=9)
    before = recognizer.transcribe(path)
    changed = recognizer.transcribe(path, hotwords=[], timestamps=True)
    assert changed == harken.load(trained, nbest=2, timestamps=True).transcribe(path)
    assert changed[0].text != before[0].text
    assert recognizer.transcribe(path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "Hello"}, "'prompt' means nothing"),
        ({"baem": 2}, "Did you mean 'beam'"),
        ({"method": "joint"}, "has no 'joint' search. Choose from: ctc"),
    ],
)
def test_an_option_that_the_model_cannot_use_is_refused(recognizer, options, message):
    with pytest.raises(harken.HarkenError, match=message):
        recognizer.transcribe([], **options)


def test_log_probs_are_distributions_whose_best_path_is_the_text(recognizer):
    paths = [row["audio_filepath"] for row in demo_rows(3)]
    for frames, result in zip(recognizer.log_probs(paths), recognizer.transcribe(paths), strict=True):
        pieces = [*recognizer.tokenizer.pieces, ""]
        text = "".join(pieces[best] for best, _ in itertools.groupby(frames.argmax(1)))
        assert text.split() == result.text.split()
        np.testing.assert_allclose(np.exp(frames).sum(1), 1, atol=1e-4)


def test_log_probs_cover_a_long_clip_and_keep_the_order(recognizer):
    rows = recognizer.log_probs([babble(1), babble(20), babble(2)], sample_rate=16000)
    seconds = [len(row) * recognizer.model.encoder.frame_seconds for row in rows]
    assert seconds == pytest.approx([1, 20, 2], abs=0.15)


def test_a_registered_search_serves_every_model_with_its_heads(recognizer, monkeypatch):
    def first_piece(search, ctc):
        return [[Hypothesis((ctc.pieces.index("e"),) * search.beam, 0.0)] for _ in ctc.log_probs.rows()]

    monkeypatch.setattr(SEARCHES, "_entries", SEARCHES.kinds())
    SEARCHES.add("mine", Method(first_piece, ("ctc",)))
    assert recognizer.transcribe(babble(1), sample_rate=16000, method="mine", beam=3)[0].text == "eee"
    assert recognizer.with_options(beam=3).search.method == "ctc"


def test_loading_a_model_leaves_the_programs_random_numbers_alone(trained):
    before = torch.get_rng_state()
    harken.load(trained)
    assert torch.equal(torch.get_rng_state(), before)


def test_using_a_pretrained_model_leaves_the_programs_settings_alone(hub, caplog, capsys):
    def settings():
        return {
            "verbosity": transformers.logging.get_verbosity(),
            "bars": transformers.logging.is_progress_bar_enabled(),
            "levels": [logging.getLogger(name).level for name in ("", "harken")],
            "filters": list(warnings.filters),
            "threads": torch.get_num_threads(),
            "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        }

    caplog.set_level(logging.INFO, "transformers")
    folder, before = hub("wav2vec2"), settings()
    capsys.readouterr()
    harken.load(folder).transcribe(babble(1), sample_rate=16000)
    assert settings() == before
    assert capsys.readouterr().err == ""


def test_each_clip_is_decoded_with_its_own_prompt_unless_the_call_has_one(hub):
    recognizer, clips, prompts = (
        harken.load(hub("whisper"), language="en"),
        [babble(1)] * 3,
        ["on", None, "on"],
    )
    prompted, bare = (
        recognizer.transcribe(clips[0], sample_rate=16000, prompt=p)[0].text for p in prompts[:2]
    )
    assert prompted != bare
    assert [found.text for found in recognizer.stream(clips, 120, None, prompts)] == [
        prompted,
        bare,
        prompted,
    ]
    overruled = recognizer.with_options(prompt="on").stream(clips, 120, None, ["off", None, "a timer"])
    assert {found.text for found in overruled} == {prompted}
