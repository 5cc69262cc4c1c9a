"""Live recognition, against the searches for whole clips on the same frames."""

import io
import json
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from rich.console import Console
from small import babble, small_encoder
from streaming import FBANK, TRANSDUCER, recognizer_of, saved_model, streaming_encoder

from harken.audio.resampling import resample
from harken.cli import listening
from harken.encoders import Encoder
from harken.errors import HarkenError
from harken.inference import live
from harken.inference.latency import appearances, word_delays
from harken.inference.recognizer import Recognizer
from harken.models.ctc import CtcModel
from harken.sequences import Padded
from harken.text.tokenizers import CharacterTokenizer

CLIP = babble(2)[:30720]  # Whole chunks of 160 ms.
TDT = TRANSDUCER | {"durations": [0, 1, 2, 3], "max_symbols_per_frame": 2}


class Speller(Encoder):
    """Its input is one-hot classes, ten frames a second, and it passes them on."""

    output_dim, feature_dim, sample_rate, frame_seconds, streams = 5, 5, 10, 0.1, True

    def output_lengths(self, num_samples):
        return num_samples

    def forward(self, inputs, seeds=None):
        return inputs

    def start(self, chunk_frames):
        return chunk_frames, torch.zeros(0, 5)

    def step(self, inputs, state, last=False):
        size, held = state[0], torch.cat([state[1], inputs])
        count = len(held) if last else len(held) // size * size
        return held[:count], (size, held[count:])


def speller():
    model = CtcModel(Speller(), " abc")
    model.head.weight.data, model.head.bias.data = 9 * torch.eye(5), torch.zeros(5)
    return Recognizer(model.eval(), CharacterTokenizer(" abc"))


def spelled(frames):
    return np.eye(5, dtype=np.float32)[[" abc.".index(frame) for frame in frames]]


def fed(stream, clip, cuts):
    for start, stop in pairwise([0, *cuts, len(clip)]):
        stream.feed(clip[start:stop])
    return stream.finish()


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (None, {}),
        (None, {"hotwords": ["cab"], "beam": 4}),
        (TRANSDUCER, {}),
        (TRANSDUCER, {"beam": 3, "hotwords": ["cab"]}),
        (TDT, {}),
        (TDT | {"durations": []}, {"beam": 3}),
    ],
)
def test_the_text_and_times_are_those_of_the_masked_whole_however_the_audio_is_cut(model, options):
    recognizer = recognizer_of(model)
    results = [
        fed(recognizer.listen(chunk_ms=160, **options), CLIP, cuts)
        for cuts in ([], [0, 1, 1, 2559, 20_000], range(0, len(CLIP), 777))
    ]
    assert results[0] == results[1] == results[2]
    assert recognizer.transcribe(CLIP, sample_rate=16000, chunk_ms=160, **options)[0].text == results[0].text
    encoder = recognizer.model.encoder
    encoder.forward = lambda inputs: encoder.in_chunks(inputs, 4)
    (whole,) = recognizer.transcribe(CLIP, sample_rate=16000, timestamps=True, **options)
    assert len(set(whole.text)) > 1
    assert results[0].text == whole.text
    assert [(word.start, word.end) for word in results[0].words] == [(w.start, w.end) for w in whole.words]


@torch.no_grad()
def test_log_probs_in_chunks_are_those_of_the_masked_whole():
    recognizer, clip = recognizer_of(), CLIP[:20_000]
    (found,) = recognizer.with_options(chunk_ms=320).log_probs(clip, sample_rate=16000)
    frames = recognizer.model.encoder.in_chunks(Padded.from_rows([torch.from_numpy(clip)]), 8)
    np.testing.assert_allclose(found, recognizer.model.head.log_probs(frames).data[0], atol=1e-4)


def test_any_rate_and_layout_gives_the_text_of_the_file():
    recognizer, samples = recognizer_of(), (resample(CLIP, 16000, 44100) * 32768).astype(np.int16)
    (expected,) = recognizer.transcribe(samples, sample_rate=44100, chunk_ms=320)
    stereo = np.stack([samples] * 2, 1)
    assert (
        fed(recognizer.listen(44100), stereo, [0, 1, 3, *range(100, len(stereo), 4410)]).text == expected.text
    )


def test_a_stream_refuses_to_promise_several_texts():
    with pytest.raises(HarkenError, match="one text"):
        recognizer_of().listen(nbest=3)


def test_channels_that_cancel_are_named_once(caplog):
    fed(recognizer_of().listen(), np.stack([CLIP, -CLIP], 1), [8000, 16000])
    assert caplog.text.count("cancel each other") == 1


@pytest.mark.parametrize("beam", [1, 4])
def test_a_pause_ends_an_utterance_and_times_run_on(beam):
    stream = speller().listen(chunk_ms=200, pause_seconds=0.6, beam=beam)
    heard = stream.feed(spelled("." * 20 + "a.ab c"))
    assert (heard.final, heard.partial, heard.text) == ("", "aab c", "aab c")
    heard = stream.feed(spelled("......"))
    assert (heard.final, heard.partial) == ("aab c", "")
    assert stream.feed(spelled("....bba")).text == "aab c b"
    heard = stream.finish()
    assert [(s.text, s.start, s.end) for s in heard.segments] == [("aab c", 2.0, 2.6), ("ba", 3.6, 3.9)]
    assert [(w.word, w.start, w.end) for w in heard.words] == [
        ("aab", 2, 2.4),
        ("c", 2.5, 2.6),
        ("ba", 3.6, 3.9),
    ]
    assert stream.finish() == heard


@pytest.mark.parametrize("beam", [1, 4])
def test_a_pause_that_the_model_fills_with_spaces_ends_an_utterance(beam):
    stream = speller().listen(chunk_ms=200, pause_seconds=0.6, beam=beam)
    assert stream.feed(spelled("ab" + " " * 10)).final == "ab"
    assert stream.feed(spelled("c.")).text == "ab c"


@pytest.mark.parametrize("model", [None, TRANSDUCER])
def test_a_stream_reads_its_ngram_model_once(model, monkeypatch, tmp_path):
    monkeypatch.setattr(live, "_LONGEST_UTTERANCE_SECONDS", 0.5)
    (lm := tmp_path / "lm.arpa").write_text(
        "\\data\\\nngram 1=4\n\n\\1-grams:\n-1\t<unk>\n-99\t<s>\n-1\t</s>\n-1\tab\n\n\\end\\\n"
    )
    stream = recognizer_of(model).listen(lm=lm, lm_weight=0, beam=2)
    lm.unlink()
    assert len(fed(stream, CLIP, []).segments) > 1


def test_speech_with_no_pause_is_cut_between_words_and_nothing_piles_up(monkeypatch):
    monkeypatch.setattr(live, "_LONGEST_UTTERANCE_SECONDS", 2)
    stream = speller().listen(chunk_ms=300)
    heard = stream.feed(spelled("abbc.ca " * 30))
    assert len(heard.partial) < 20
    stream.feed(spelled("." * 300))
    assert len(stream._utterances._frames) < 15
    assert stream.finish().text == " ".join(["abcca"] * 30)


def test_a_hot_word_wins_a_close_call():
    frames = spelled("a.b.")
    frames[2, 3] = 0.9
    assert fed(speller().listen(chunk_ms=100), frames, []).text == "ab"
    assert fed(speller().listen(chunk_ms=100, hotwords=["ac"]), frames, []).text == "ac"


def test_a_word_appears_when_the_chunk_with_its_last_token_is_complete():
    shown = appearances(speller().with_options(chunk_ms=400), spelled("..a.b c....."))
    assert shown == [("ab", 0.8), ("c", 0.8)]
    assert list(word_delays([("b", 0.1), ("ab", 0.5), ("c", 0.7)], shown)) == pytest.approx([0.3, 0.1])


def test_what_cannot_be_heard_live_is_refused_and_loses_nothing(caplog):
    with pytest.raises(HarkenError, match=r"encoder\.streaming=true"):
        recognizer_of(encoder=small_encoder()).listen()
    recognizer = recognizer_of()
    for options in ({"chunk_ms": 0}, {"sample_rate": 0}, {"pause_seconds": float("nan")}):
        with pytest.raises(HarkenError, match=next(iter(options))):
            recognizer.listen(**options)
    assert recognizer.listen().finish().text == ""
    stream = recognizer.listen(chunk_ms=330)
    assert "chunks are 320 ms" in caplog.text
    for samples, cause in (
        (b"\0\0", "frombuffer"),
        ("a.wav", "transcribe"),
        (np.array([np.nan]), "NaN"),
        (np.zeros((20, 20)), "shape"),
    ):
        with pytest.raises(HarkenError, match=cause):
            stream.feed(samples)
    assert fed(stream, CLIP, []) == fed(recognizer.listen(), CLIP, [])
    with pytest.raises(HarkenError, match="has finished"):
        stream.feed(CLIP)


def test_an_attention_model_streams_through_its_ctc_head():
    model = {"kind": "ctc_attention", "decoder": {"num_layers": 1}}
    recognizer = recognizer_of(model, streaming_encoder("lstm", FBANK, num_layers=1))
    assert (
        fed(recognizer.listen(), CLIP, []).text == fed(recognizer.listen(method="ctc"), CLIP, []).text != ""
    )


def test_standard_input_gives_the_text_of_the_file(harken_cli, monkeypatch, tmp_path):
    def piped(content, *options):
        monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(content), isatty=lambda: False))
        return harken_cli("transcribe", tmp_path / "model", "-", *options)

    saved_model().save(tmp_path / "model")
    for name in ("a.flac", "a.wav"):
        soundfile.write(file := tmp_path / name, resample(CLIP, 16000, 8000), 8000)
        expected = harken_cli("transcribe", tmp_path / "model", file, "--chunk-ms", 320).out
        assert piped(file.read_bytes(), "--chunk-ms", 320).out == expected != "\n"
    record = json.loads(piped(file.read_bytes(), "--chunk-ms", 320, "--timestamps").out)
    assert [word["word"] for word in record["words"]] == expected.split()
    assert "--chunk-ms" in piped(file.read_bytes()).err
    for content in (b"", file.read_bytes()[44:]):
        assert "no audio with a header" in piped(content, "--chunk-ms", 320).err


def encoded(rate, form="WAV"):
    soundfile.write(file := io.BytesIO(), CLIP, rate, format=form)
    return file.getvalue()


def pipe(monkeypatch, content):
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(content)))


def test_a_pipe_may_close_within_a_sample_but_not_change_its_rate(monkeypatch):
    pipe(monkeypatch, encoded(16000)[: 44 + 2 * 16384 + 1])
    assert sum(len(block) for _, block in listening._blocks()) == 16384
    pipe(monkeypatch, encoded(16000, "MP3") * 3 + encoded(22050, "MP3"))
    with pytest.raises(HarkenError, match="changes its format"):
        list(listening._blocks())


@pytest.mark.parametrize(("stated", "kept"), [(0x7FFFF000, False), (0x80000000, False), (1000, True)])
def test_the_length_that_a_recorder_makes_up_does_not_end_the_stream(monkeypatch, stated, kept):
    pipe(monkeypatch, header := encoded(16000)[:40] + stated.to_bytes(4, "little"))
    assert listening._Pipe().read(4096) == (header if kept else header[:40] + b"\xff" * 4)


def test_a_terminal_shows_all_of_a_long_partial_text(monkeypatch):
    screen = Console(file=io.StringIO(), force_terminal=True, width=4, soft_wrap=True, _environ={})
    monkeypatch.setattr(listening, "console", screen)
    monkeypatch.setattr(live.Live, "feed", lambda *_: live.Heard(partial="one two six"))
    pipe(monkeypatch, encoded(16000)[:100])
    listening.listen(recognizer_of(), None, None)
    assert "six" in screen.file.getvalue()
