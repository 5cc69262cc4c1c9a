import itertools
import json
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from small import babble, read_jsonl, write_jsonl
from tones import FRAME, reader, speech

import harken
from harken.audio.resampling import resample, resample_blocks
from harken.audio.splitting import mark_silence, trim_silence
from harken.inference.long_audio import stitch
from harken.inference.recognizer import Recognizer


@pytest.fixture
def tones(harken_cli, monkeypatch):
    monkeypatch.setattr(Recognizer, "load", lambda model, device, **search: reader(**search))
    return lambda command, *arguments: harken_cli(command, "tones", *arguments)


@pytest.mark.parametrize(("ctc_alone", "pauses"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("beam", [1, 3])
def test_no_word_is_lost_doubled_or_moved_at_a_join(ctc_alone, pauses, beam, monkeypatch):
    monkeypatch.setattr("harken.audio.splitting._MOST_SWING", 0)  # Unlike speech, unbroken tones are steady.
    samples, words = speech(300, pauses)
    (result,) = reader(ctc_alone, timestamps=True, beam=beam).transcribe(samples, sample_rate=16000)
    assert len(result.segments) > 8
    assert result.text.split() == [word for word, *_ in words] == [word.word for word in result.words]
    np.testing.assert_allclose([(w.start, w.end) for w in result.words], [w[1:] for w in words], atol=0.021)


@pytest.mark.parametrize("shift", [-1, 1])
def test_windows_that_place_each_token_a_frame_apart_still_give_it_once(shift):
    def window(start, offset):
        classes = torch.where((torch.arange(start, start + 100) + offset) % 8 == 4, 0, 1)
        return (9.0 * torch.nn.functional.one_hot(classes)).log_softmax(-1)

    frames = torch.cat(list(stitch([window(72 * n, shift * (n % 2)) for n in range(6)], 72)))
    assert (len(frames), int((frames.argmax(-1) == 0).sum())) == (460, 58 if shift > 0 else 57)


@pytest.mark.parametrize("ctc_alone", [True, False])
def test_the_model_never_hears_a_long_pause_and_the_words_around_it_keep_their_times(ctc_alone):
    word = np.repeat(np.float32([0] * 9 + [0.1, 0, 0.2, 0, 0.3] + [0] * 9), FRAME)[:-7]
    hum = np.random.default_rng(0).normal(0, 0.003, 20 * 16000).astype(np.float32)
    recognizer, heard = reader(ctc_alone, timestamps=True), []
    recognizer.model.encoder.register_forward_pre_hook(
        lambda _, given: heard.append(int(given[0].lengths.sum()))
    )
    (result,) = recognizer.transcribe(np.concatenate([hum, word] * 3 + [hum]), sample_rate=16000)
    assert result.text == "ABC ABC ABC"
    assert [found.start for found in result.words] == pytest.approx([20.18, 40.64, 61.1], abs=0.03)
    assert sum(heard) < 8 * 16000


def test_sound_that_starts_late_is_heard_alone_and_keeps_its_times():
    word = np.repeat(np.float32([0.1, 0, 0.2, 0, 0.3, 0, 0, 0]), FRAME)
    recognizer, heard = reader(timestamps=True), []
    recognizer.model.encoder.register_forward_pre_hook(
        lambda _, given: heard.extend(given[0].lengths.tolist())
    )
    (result,) = recognizer.transcribe(np.pad(word, (4 * 16000, 0)), sample_rate=16000)
    assert [(found.word, found.start) for found in result.words] == [("ABC", 4.0)]
    assert heard == [len(word) + 1600]


def test_wav2vec2_hears_a_recording_in_short_windows_and_a_clip_whole(hub):
    recognizer, heard = harken.load(hub("wav2vec2")), []
    recognizer.model.encoder.register_forward_pre_hook(lambda _, given: heard.append(given[0].width / 16000))
    recognizer.transcribe(babble(50), sample_rate=16000)
    assert set(heard) == {10}
    recognizer.transcribe(babble(20), sample_rate=16000)
    assert heard[-1] == 20


def test_a_speaker_far_quieter_than_the_last_is_not_taken_for_a_pause():
    samples = np.concatenate([babble(8), babble(9) / 200, np.zeros(5 * 16000, np.float32), babble(3)])
    marked = list(mark_silence(np.array_split(samples, 37), 16000))
    assert np.array_equal(np.concatenate([block for _, block in marked]), samples)
    silent = np.flatnonzero(np.concatenate([np.full(len(block), silent) for silent, block in marked])) / 16000
    assert (silent[0], silent[-1], len(silent) / 16000) == pytest.approx((17.4, 21.6, 4.2), abs=0.11)


def test_real_speech_in_noise_as_loud_as_itself_is_not_taken_for_a_pause(corpora):
    files = sorted((corpora / "LibriSpeech/test-clean-sample").rglob("*.flac"))[::16]
    samples = np.concatenate([soundfile.read(file, dtype="float32")[0] for file in files])
    noise = np.random.default_rng(0).normal(0, samples.std(), len(samples)).astype(np.float32)
    silent = np.concatenate(
        [np.full(len(block), silent) for silent, block in mark_silence([samples + noise], 16000)]
    )
    assert np.square(samples[silent]).sum() < 1e-3 * np.square(samples).sum()


def test_words_that_the_model_cannot_write_keep_their_audio_at_a_segments_end(tones, tmp_path):
    samples, words = speech(4, pauses=False)
    soundfile.write(tmp_path / "a.wav", samples, 16000)
    corpus = write_jsonl(
        tmp_path / "in.jsonl", [{"audio_filepath": "a.wav", "text": f"{words[0][0]} — 1 2 3"}]
    )
    tones("align", corpus, "--segments", tmp_path / "out.jsonl")
    (segment,) = read_jsonl(tmp_path / "out.jsonl")
    assert segment["offset"] + segment["duration"] >= words[-1][2]


def test_a_long_file_is_never_held_whole(tmp_path):
    samples = speech(3000)[0]
    soundfile.write(tmp_path / "long.wav", samples, 16000)
    tracemalloc.start()
    reader().transcribe(tmp_path / "long.wav", batch_seconds=12)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < samples.nbytes / 3


@pytest.mark.parametrize("rate", [8000, 44100])
def test_resampling_in_blocks_equals_resampling_whole(rate):
    samples = np.random.default_rng(0).normal(0, 0.1, 50_001).astype(np.float32)
    joined = np.concatenate(list(resample_blocks(np.array_split(samples, 9), rate, 16000)))
    np.testing.assert_allclose(joined, resample(samples, rate, 16000), atol=1e-5)


def test_every_format_holds_every_word_and_a_bad_file_stops_nothing(tones, tmp_path):
    samples, words = speech(60)
    text, calls = " ".join(word for word, *_ in words), tmp_path / "calls"
    for name in ("a/call.wav", "b/call.wav"):
        (calls / name).parent.mkdir(parents=True)
        soundfile.write(calls / name, samples, 16000)
    (calls / "a/bad.wav").write_bytes(b"RIFF")
    outcome = tones("transcribe", calls, "--format", "srt", "--out", tmp_path / "subtitles")
    assert (outcome.status, "bad.wav" in outcome.err) == (2, True)
    assert sorted(path.name for path in (tmp_path / "subtitles").iterdir()) == ["call-2.srt", "call.srt"]
    blocks = [
        block.splitlines() for block in (tmp_path / "subtitles/call.srt").read_text().strip().split("\n\n")
    ]
    assert " ".join(block[2] for block in blocks) == text
    assert (blocks[0][1][:17], blocks[1][0]) == ("00:00:00,200 --> ", "2")

    one = calls / "a/call.wav"
    assert tones("transcribe", one, "--format", "vtt").out.startswith("WEBVTT\n\n00:00:00.200 --> ")
    rows = [line.split() for line in tones("transcribe", one, "--format", "ctm").out.splitlines()]
    assert (rows[0][:3], " ".join(row[4] for row in rows)) == (["call", "1", "0.200"], text)
    first = json.loads(tones("transcribe", one, "--json", "--timestamps").out)["words"][0]
    assert first == dict(zip(("word", "start", "end"), words[0], strict=True), confidence=1.0)

    tones("transcribe", calls, "--out", tmp_path / "labels.jsonl")
    assert [(row["text"], row["confidence"]) for row in read_jsonl(tmp_path / "labels.jsonl")] == [
        (text, 1.0)
    ] * 2
    refused = tones("transcribe", tmp_path / "labels.jsonl", "--out", tmp_path / "labels.jsonl")
    assert (refused.status, "one of the inputs" in refused.err) == (2, True)


def test_a_recording_is_cut_into_segments_that_say_their_own_text(tones, tmp_path):
    samples, words = speech(200)
    soundfile.write(tmp_path / "long.wav", samples, 16000)
    written = [word.capitalize() + "," * (index % 5 == 0) for index, (word, *_) in enumerate(words)]
    rows = [{"text": " ".join([*written[:9], "42", *written[9:]])}, {"text": "ab " * 9000}]
    corpus = write_jsonl(
        tmp_path / "in.jsonl",
        [row | {"audio_filepath": "long.wav", "id": str(n)} for n, row in enumerate(rows)],
    )
    outcome = tones("align", corpus, "--json", "--segments", tmp_path / "out.jsonl", "--max-seconds", 8)
    assert (outcome.status, "in.jsonl:2: The text needs" in outcome.err) == (2, True)
    aligned = json.loads(outcome.out.splitlines()[0])["words"]
    assert aligned.pop(9)["confidence"] == 0
    assert [word["word"] for word in aligned] == written
    np.testing.assert_allclose([(w["start"], w["end"]) for w in aligned], [w[1:] for w in words], atol=1e-3)
    segments = read_jsonl(tmp_path / "out.jsonl")
    assert " ".join(row["text"] for row in segments) == rows[0]["text"]
    assert max(row["duration"] for row in segments) <= 8
    heard = [
        json.loads(line)["text"]
        for line in tones("transcribe", tmp_path / "out.jsonl", "--json").out.splitlines()
    ]
    assert heard == [row["text"].upper().replace(",", "").replace("42 ", "") for row in segments]


def test_an_lm_is_built_from_a_corpus_and_tuned(harken_cli, trained, tmp_path):
    pytest.importorskip("flashlight.lib.text.decoder.kenlm", reason="The lm extra is not installed")
    lm, dev = tmp_path / "text.arpa", trained.parent / "dev.jsonl"
    assert harken_cli("lm", trained.parent / "train.jsonl", lm).status == 0
    tuned = json.loads(harken_cli("tune", trained, dev, "--lm", lm, "--beam", 2, "--json").out)
    flags = "--lm", lm, "--beam", 2, "--lm-weight", tuned["lm_weight"], "--word-bonus", tuned["word_bonus"]
    assert json.loads(harken_cli("evaluate", trained, dev, "--json", *flags).out) == tuned["score"]
    assert (
        tuned["score"]["wer"]
        <= json.loads(harken_cli("evaluate", trained, dev, "--json", *flags[:4]).out)["wer"]
    )


def test_whisper_gives_subtitles_that_are_cut_by_its_word_times(harken_cli, hub, tmp_path):
    soundfile.write(tmp_path / "long.wav", babble(20), 16000)
    cues = harken_cli("transcribe", hub("whisper"), tmp_path / "long.wav", "--format", "srt").out
    assert cues.count(" --> ") > 1


def test_a_recording_has_one_language_and_a_corpus_in_several_is_reported(hub, monkeypatch, caplog):
    recognizer, guesses = harken.load(hub("whisper")), itertools.cycle(["de", "fr"])
    recognizer.model.cap.tokens_per_second.fill_(0)
    monkeypatch.setattr("harken.inference.seeking._LEAST_WINDOW_SHARE", 1)
    monkeypatch.setattr(recognizer.model, "_detect", lambda frames: [next(guesses) for _ in frames.rows()])
    (long,) = recognizer.transcribe(babble(65), sample_rate=16000)
    assert long.language == "de"
    assert next(guesses) == "fr"  # It was asked once.
    recognizer.transcribe([babble(1)] * 2, sample_rate=16000, language="auto")
    assert "several" not in caplog.text
    recognizer.transcribe([babble(1)] * 3, sample_rate=16000)
    assert "several: de (2), fr (1)" in caplog.text


def hiss(seconds, level=0.003):
    return np.random.default_rng(0).normal(0, level, round(seconds * 16000)).astype(np.float32)


@pytest.mark.parametrize(
    "clip",
    [hiss(10, 0), hiss(0.02, 0.3), hiss(0.5, 0.001), hiss(1.5, 0.1), np.r_[hiss(20.03, 0), hiss(20)]],
    ids=["digital", "20 ms", "short and faint", "loud", "two backgrounds"],
)
def test_a_decoder_writes_nothing_for_silence(hub, clip):
    assert harken.load(hub("whisper")).transcribe(clip, sample_rate=16000)[0].text == ""


def test_silence_is_trimmed_to_a_margin_and_a_short_steady_word_is_kept():
    trimmed = trim_silence(np.r_[hiss(3), babble(2), hiss(4, 0)], 16000)
    assert len(trimmed) / 16000 == pytest.approx(2.8, abs=0.11)
    assert len(trim_silence(hiss(0.4, 0.1), 16000)) == 6400
    *_, (ends_silent, _) = mark_silence([np.r_[babble(2), hiss(4.05, 0)]], 16000)
    assert ends_silent


def test_speech_that_the_transcript_lacks_is_in_no_segment(tones, tmp_path):
    samples, words = speech(30, pauses=False)
    soundfile.write(tmp_path / "a.wav", samples, 16000)
    kept = words[5:12] + words[16:24]
    row = {"audio_filepath": "a.wav", "text": " ".join(word for word, *_ in kept)}
    out = tmp_path / "out.jsonl"
    outcome = tones("align", write_jsonl(tmp_path / "in.jsonl", [row]), "--json", "--segments", out)
    result = json.loads(outcome.out)
    np.testing.assert_allclose([(w["start"], w["end"]) for w in result["words"]], [w[1:] for w in kept])
    assert len(result["skipped"]) == 3
    assert "Skipped" in outcome.err
    for segment, (first, last) in zip(read_jsonl(out), [(5, 11), (16, 23)], strict=True):
        assert words[first - 1][2] <= segment["offset"] <= words[first][1]
        assert words[last][2] <= segment["offset"] + segment["duration"] <= words[last + 1][1]


def test_a_space_after_the_last_word_is_no_skipped_speech(tones, tmp_path):
    samples, words = speech(3, pauses=False)  # wav2vec2 writes such a space, over several frames.
    soundfile.write(tmp_path / "a.wav", np.insert(samples, -3200, np.full(2560, 0.4)), 16000)
    row = {"audio_filepath": "a.wav", "text": " ".join(word for word, *_ in words)}
    out = tmp_path / "out.jsonl"
    outcome = tones("align", write_jsonl(tmp_path / "in.jsonl", [row]), "--json", "--segments", out)
    assert "skipped" not in json.loads(outcome.out)
    (segment,) = read_jsonl(out)
    assert segment["offset"] + segment["duration"] > words[-1][2] + 0.3
