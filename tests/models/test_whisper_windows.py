"""The windows that Whisper trains on."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
import whole_whisper
from small import babble
from tiny_hub import batch_of, build

import harken
from harken.data import timelines
from harken.data.loading.plan import device_batches
from harken.data.utterance import Utterance
from harken.models.whisper_times import TimeTokens
from harken.models.whisper_windows import Phrase, Row, WindowMaker

RATE, TIMES = 100, range(1000, 2501)
MAKER = WindowMaker(RATE, 30 * RATE, 444, 223, TimeTokens(TIMES, 2), True, 0.5, 0.5)


def random_rows(random):
    """Row n's samples and tokens are all n, and its prompt's are 500 + n."""
    rows = []
    for mark in range(1, random.integers(2, 30)):
        length = random.choice([1, 3000, *random.integers(20, 900, 12)])
        tokens = [mark] * random.choice([0, 444, *random.integers(1, 90, 12)])
        prompt = [500 + mark] * random.choice([0] * 8 + [5, 223])
        samples = torch.full((length,), float(mark))
        rows.append(Row(samples, [Phrase(0, length, tokens)], random.choice(["en", "en", "fr"]), prompt))
    return rows


@pytest.mark.parametrize("seed", range(40))
def test_every_row_is_whole_in_one_window_and_its_times_are_where_its_samples_lie(seed):
    rows = random_rows(np.random.default_rng(seed))
    windows = MAKER(rows, range(99 * seed, 99 * seed + len(rows)))
    assert sorted(row for window in windows for row in window.rows) == list(range(len(rows)))
    for window in windows:
        own = [rows[row] for row in window.rows]
        assert len(window.samples) <= 3000
        assert len(window.labels) + (len(window.prompt) + 1 if window.prompt else 0) <= 444
        assert len({row.language for row in own}) == 1
        assert [token for token in window.labels if token not in TIMES] == [t for r in own for t in r.tokens]
        assert not set(window.prompt) & {row + 1 for row in window.rows}
        places = [np.flatnonzero(window.samples == row + 1)[: len(rows[row].samples)] for row in window.rows]
        assert [np.ptp(place) + 1 for place in places] == [len(row.samples) for row in own]
        times = [2 * (token - TIMES.start) for token in window.labels if token in TIMES]
        expected = [x for row, at in zip(own, places, strict=True) if row.tokens for x in (at[0], at[-1] + 1)]
        if len(window.samples) > (end := places[-1][-1] + 1):  # A clip that the window cuts off.
            expected.append(end)
        assert times == sorted(times)
        assert times == (pytest.approx(expected, abs=4) if window.is_timed else [])


def test_the_shares_are_kept_and_a_rows_own_prompt_is_always_read():
    rows = [Row(torch.ones(1100), [Phrase(0, 1100, [n])], "en", [7] * (n == 0), [8]) for n in range(300)]
    windows = MAKER(rows, range(len(rows)))
    assert len(windows) == 150
    assert np.mean([window.is_timed for window in windows]) == pytest.approx(0.5, abs=0.1)
    assert np.mean([bool(window.prompt) for window in windows]) == pytest.approx(0.5, abs=0.1)
    assert np.mean([len(window.samples) == 3000 for window in windows]) == pytest.approx(0.25, abs=0.1)
    assert next(window.prompt for window in windows if 0 in window.rows) == [7]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return whole_whisper.save(tmp_path_factory.mktemp("whisper"))


def joining(source, **settings):
    model = {"kind": "whisper", "language": "en", "join_clips": True} | settings
    model, tokenizer = build({"source": source, "window": "full", "spec_augment": None}, model)
    return model.train(), tokenizer


@torch.no_grad()
def test_a_joined_window_has_the_loss_that_transformers_gives_its_times_and_prompt(source, monkeypatch):
    monkeypatch.setattr("harken.models.whisper_windows._MOST_GAP_SECONDS", 0)
    model, tokenizer = joining(source, timestamp_share=1)
    batch = batch_of(model, tokenizer, [16000, 16000], ["on", "on"], prompts=["lamp", None])
    batch.inputs.data[1] = batch.inputs.data[0]
    names = hf.AutoTokenizer.from_pretrained(source)
    start = names.encode("<|startofprev|> lamp<|startoftranscript|><|en|><|transcribe|>")
    zero, one, two = (whole_whisper.FIRST_TIME + 50 * second for second in range(3))
    labels = [zero, *tokenizer.encode("on"), one, one, *tokenizer.encode("on"), two, whole_whisper.END]
    extractor = hf.AutoFeatureExtractor.from_pretrained(source)
    features = extractor(batch.inputs.data.flatten().numpy(), sampling_rate=16000, return_tensors="pt")
    network = hf.WhisperForConditionalGeneration.from_pretrained(source)
    logits = network(**features, decoder_input_ids=torch.tensor([start + labels[:-1]])).logits[0]
    expected = torch.nn.functional.cross_entropy(logits[len(start) - 1 :], torch.tensor(labels))
    loss = model(batch)
    assert loss.count == len(labels)
    assert float(loss.sum) / loss.count == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("seconds", [1.0, 2.7, 14.0, 26.0])
def test_a_batch_is_joined_into_no_more_windows_than_the_device_was_promised(hub, seconds):
    model, _ = joining(hub("whisper"))
    costs = model.joined_seconds(np.full(200, seconds), np.full(200, 9))
    size = round(seconds / 0.9 * 16000)
    rows = [
        Row(torch.zeros(size), [Phrase(0, size, [1] * 9)], "en", []) for _ in next(device_batches(costs, 91))
    ]
    assert len(model._windows(rows, range(len(rows)))) == 3


def built(source, train, **overrides):
    settings = {"encoder": source, "model.language": "en", "augment.speeds": [1.0]}
    dev = [{"audio": babble(2), "sample_rate": 16000, "text": "off"}]
    module, _ = harken.build("finetune_whisper", train=train, dev=dev, overrides=settings | overrides)
    return module.model, module.prepared


def test_rows_that_cannot_share_a_window_are_not_promised_one(hub):
    kinds = [{"language": "fr"}, {"language": "de"}, {"language": "en", "prompt": "a timer " * 40}]
    rows = [{"audio": babble(1)[n:], "sample_rate": 16000, "text": "on"} | kinds[n % 3] for n in range(18)]
    model, prepared = built(hub("whisper"), rows, **{"batch.seconds": 30, "batch.device_seconds": 60})
    batches = prepared.loader[0].batches
    assert sorted((*set(batch.languages), len(batch.ids)) for batch in batches) == [
        ("de", 6),
        *[("en", 2)] * 3,
        ("fr", 6),
    ]
    assert all(len(model._windows(list(model._rows(batch)), batch.seeds)) <= 2 for batch in batches)


def test_subtitles_train_with_their_own_times_and_the_text_before_them(source, tmp_path):
    soundfile.write(tmp_path / "talk.wav", babble(9), 16000)
    cues = [("01,000", "02,000", "one"), ("04,000", "05,500", "two"), ("05,800", "08,000", "three")]
    blocks = (f"{n}\n00:00:{a} --> 00:00:{b}\n{text}\n" for n, (a, b, text) in enumerate(cues, 1))
    (tmp_path / "talk.srt").write_text("\n".join(blocks))
    shares = {"model.join_clips": False, "model.timestamp_share": 1, "model.prompt_share": 1}
    model, prepared = built(source, tmp_path / "talk.srt", **shares, **{"augment.speeds": [0.8]})
    (batch,), encode = prepared.loader[0].batches, prepared.saved.tokenizer.encode
    window = max(model._windows(list(model._rows(batch)), batch.seeds), key=lambda it: len(it.samples))
    rest = encode("two three")[len(encode("two")) :]
    a, b, c, d = (whole_whisper.FIRST_TIME + round(50 * seconds / 0.8) for seconds in (0, 1.5, 1.81, 4))
    assert window.labels == pytest.approx([a, *encode("two"), b, c, *rest, d], abs=1)
    assert window.prompt == encode("one")


def test_a_clip_follows_the_row_before_unless_that_has_its_text_or_another_language():
    row = Utterance("id", "on", None, "file", 1)
    previous = [replace(row, text="off"), row, replace(row, text="aus", language="de")]
    assert [timelines.read(row, each, list).before for each in previous] == [list("off"), [], []]


def test_cues_that_share_a_token_are_one_phrase():
    cues = [(0, 0.2, "你"), (0.2, 0.5, "好"), (0.6, 1, "吗")]
    row = Utterance("id", "你好吗", None, "file", 1, timeline=timelines.write(cues, ""))
    tokens = {"": [], "你": [1], "你好": [2], "你好吗": [2, 3]}
    assert timelines.read(row, row, tokens.get).phrases == [(0, 0.5, [2]), (0.6, 1, [3])]


@torch.no_grad()
def test_joining_depends_on_nothing_but_the_batch(hub):
    model, tokenizer = joining(hub("whisper"))
    batch = batch_of(model, tokenizer, [9000, 4000, 7000], ["on", "off", ""], seeds=[1, 2, 3])
    first, unseeded = model(batch).sum, model(batch.without_seeds()).sum
    assert model(batch).sum == first != unseeded == model(batch.without_seeds()).sum
