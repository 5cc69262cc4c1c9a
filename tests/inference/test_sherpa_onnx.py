"""Exports for sherpa-onnx, run in sherpa-onnx."""

import runpy

import numpy as np
import pytest
from small import babble, small_encoder
from streaming import TRANSDUCER, saved_model, streaming_encoder

import harken

pytest.importorskip("sherpa_onnx")

CLIPS = [babble(2), babble(3)[:41_234], babble(1)[:9000]]


@pytest.fixture
def export(harken_cli, tmp_path):
    def export(saved, *options):
        saved.save(tmp_path / "model")
        return harken_cli("export", tmp_path / "model", tmp_path / "out", "--to", "sherpa-onnx", *options)

    return export


@pytest.mark.parametrize(
    ("model", "kind", "chunk_ms"),
    [
        (None, "conformer", 160),
        (TRANSDUCER, "transformer", 160),
        (None, "lstm", None),
        (TRANSDUCER, "lstm", None),
    ],
)
def test_sherpa_onnx_gives_harkens_text_and_times_alone_and_in_a_batch(
    export, tmp_path, model, kind, chunk_ms
):
    saved = saved_model(model, streaming_encoder(kind, num_layers=1, factor=8))
    outcome = export(saved, *(["--chunk-ms", chunk_ms] if chunk_ms else []))
    assert outcome.status == 0, outcome.err
    example = (create := runpy.run_path(tmp_path / "out/example.py")["Recognizer"])()
    recognizer = harken.load(tmp_path / "model", chunk_ms=chunk_ms, timestamps=True)
    expected = recognizer.transcribe(CLIPS, sample_rate=16000)
    assert len(set(expected[0].text)) > 1
    assert [example.transcribe(clip, 16000) for clip in CLIPS] == [result.text for result in expected]
    assert example.transcribe(CLIPS[0][:100], 16000) == ""
    if model:
        (hotwords := tmp_path / "hotwords.txt").write_text("cab :30\n")
        biased = create(
            decoding_method="modified_beam_search",
            max_active_paths=20,
            hotwords_file=str(hotwords),
            modeling_unit="bpe",
            bpe_vocab=str(tmp_path / "out/bpe.vocab"),
        )
        assert "cab cab" in biased.transcribe(CLIPS[0], 16000)

    sherpa = example.recognizer
    streams = [sherpa.create_stream() for _ in CLIPS[:2]]
    for stream, clip in zip(streams, CLIPS, strict=False):
        stream.accept_waveform(16000, clip)
    for _ in range(11 if chunk_ms else 1):
        sherpa.decode_streams(streams)
    for stream, whole in zip(streams, expected, strict=False):
        found = sherpa.get_result_all(stream) if chunk_ms else stream.result
        times = [time for token, time in zip(found.tokens, found.timestamps, strict=True) if token.strip()]
        assert whole.text.startswith(" ".join(found.text.split()))
        assert {word.start for word in whole.words if word.start < times[-1]} <= set(np.round(times, 3))


def test_a_transducer_with_other_features_gives_its_ctc_head_in_int8(export, tmp_path):
    saved = saved_model(TRANSDUCER | {"ctc_weight": 0.5}, small_encoder("lstm", num_layers=1))
    outcome = export(saved, "--int8")
    assert "CTC head alone" in " ".join(outcome.err.split())
    assert b"MatMulInteger" in (tmp_path / "out/model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("model", "settings", "options", "remedy"),
    [
        (None, {}, ["--chunk-ms", 320], "encoder.streaming=true"),
        (None, {"features": {"normalization": "global"}}, [], "encoder.features.kind=fbank"),
        (TRANSDUCER | {"durations": [0, 1, 2]}, {"features": {"kind": "fbank"}}, [], "model.durations=[1]"),
    ],
)
def test_what_sherpa_onnx_cannot_run_names_the_setting(export, tmp_path, model, settings, options, remedy):
    outcome = export(saved_model(model, small_encoder(**settings)), *options)
    assert (outcome.status, remedy in outcome.err, (tmp_path / "out").exists()) == (2, True, False)
