import pickle
import shutil

import numpy as np
import pytest
from clips import clip_row, noise, write_audio, write_manifest
from hypothesis import given
from hypothesis import strategies as st

from harken.audio.source import Source
from harken.data.audit import audit
from harken.data.corpus import Corpus
from harken.data.utterance import Utterance
from harken.errors import HarkenError


def corpus_of(folder, rows):
    return audit(write_manifest(folder / "rows.jsonl", rows)).corpus


def numbered(folder, seeds):
    rows = [clip_row(folder, f"{seed}.wav", seed, (seed + 1) / 100, speaker=f"s{seed % 3}") for seed in seeds]
    return corpus_of(folder, rows)


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    return [numbered(tmp_path_factory.mktemp("half"), seeds) for seeds in (range(5), range(5, 10))]


def test_a_row_comes_back_as_it_was_written(tmp_path):
    fields = {"id": "007", "text": "日本語", "speaker": "ann", "language": "ja", "channel": 0}
    corpus = corpus_of(tmp_path, [clip_row(tmp_path, "a.wav", 0, offset=0.25, duration=0.5, **fields)])
    source = Source(str(tmp_path / "a.wav"), offset=0.25, duration=0.5, channel=0)
    assert list(corpus) == [Utterance("007", "日本語", source, str(tmp_path / "rows.jsonl"), 1, "ann", "ja")]
    assert corpus[0] == corpus[-1] == next(iter(corpus))
    assert (corpus.num_samples[0], corpus.sample_rates[0], corpus.seconds[0]) == (8000, 16_000, 0.5)
    with pytest.raises(IndexError):
        corpus[1]
    with pytest.raises(ValueError, match="read-only"):
        corpus.seconds[0] = 2


@given(st.lists(st.integers(0, 4)), st.data())
def test_selecting_and_joining_behave_like_lists(halves, first, data):
    seeds = [*first, *range(5, 10)]
    chosen = data.draw(st.lists(st.integers(0, len(seeds) - 1)))
    corpus = Corpus.concat([halves[0].select(first), halves[1]]).select(chosen)
    seeds = [seeds[index] for index in chosen]
    texts = [f"clip {seed}" for seed in seeds]
    assert list(corpus.texts()) == [row.text for row in corpus] == texts
    assert [corpus[index].text for index in range(len(corpus))] == texts
    assert corpus.num_samples.tolist() == [160 * (seed + 1) for seed in seeds]
    assert [corpus.speakers[code] for code in corpus.speaker_codes] == [f"s{seed % 3}" for seed in seeds]
    assert list(pickle.loads(pickle.dumps(corpus))) == list(corpus)


def test_an_unknown_speaker_has_the_code_minus_one(tmp_path):
    rows = [clip_row(tmp_path, "a.wav", 0), clip_row(tmp_path, "b.wav", 1, speaker="ann")]
    assert corpus_of(tmp_path, rows).speaker_codes.tolist() == [-1, 0]


def test_features_last_as_stated_or_a_hundredth_of_a_second_a_frame(tmp_path, halves):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.ones((50, 24)))
    rows = [
        {"features_filepath": "a.npy", "text": "a"},
        {"features_filepath": "b.npy", "text": "b", "duration": 2},
    ]
    corpus = corpus_of(tmp_path, rows)
    assert (corpus.feature_dim, halves[0].feature_dim) == (24, None)
    assert (corpus.num_samples.tolist(), corpus.sample_rates.tolist()) == ([50, 50], [0, 0])
    assert corpus.seconds.tolist() == [0.5, 2.0]
    with pytest.raises(HarkenError, match="features of width 24"):
        Corpus.concat([corpus, halves[0]])


def test_the_fingerprint_follows_text_audio_and_order_but_not_the_place(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    rows = [clip_row(here, "a.wav", 0, text="ab"), clip_row(here, "b.wav", 1, text="c")]
    original = corpus_of(here, rows)
    shutil.copytree(here, there)
    assert corpus_of(there, rows).fingerprint == original.fingerprint
    assert Corpus.concat([original.select([0]), original.select([1])]).fingerprint == original.fingerprint
    retold = corpus_of(there, [rows[0] | {"text": "a"}, rows[1] | {"text": "bc"}])
    write_audio(there / "b.wav", noise(seed=2))
    variants = [original, original.select([1, 0]), retold, corpus_of(there, rows)]
    assert len({corpus.fingerprint for corpus in variants}) == 4


def test_a_pickle_names_the_mapped_file_and_outlives_its_replacement(tmp_path):
    corpus = corpus_of(tmp_path, [clip_row(tmp_path, "a.wav", 0, text="word " * 2000)])
    assert len(pickle.dumps(corpus)) < 2000
    numbered(tmp_path, [1, 2])
    assert pickle.loads(pickle.dumps(corpus))[0].text == corpus[0].text != ""
