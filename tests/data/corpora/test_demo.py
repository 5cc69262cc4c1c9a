import json
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import soundfile

import harken

DEMO = Path(harken.__file__).parent / "data/corpora/demo"


@pytest.fixture(scope="module")
def splits():
    return {
        name: [json.loads(line) for line in (DEMO / f"{name}.jsonl").read_text().splitlines()]
        for name in ("train", "dev", "test")
    }


def test_it_takes_under_five_megabytes_even_in_disk_blocks():
    assert sum(-(-path.stat().st_size // 4096) * 4096 for path in DEMO.rglob("*")) < 5_000_000


@pytest.mark.parametrize("key", ["id", "speaker", "text"])
def test_no_two_splits_share_a_voice_or_a_sentence(splits, key):
    for first, second in combinations(splits.values(), 2):
        assert {row[key] for row in first}.isdisjoint(row[key] for row in second)


def test_it_has_many_voices(splits):
    assert len({row["speaker"] for row in splits["train"]}) >= 20
    assert len({row["speaker"] for row in splits["test"]}) >= 5


def test_every_word_is_trained_many_times(splits):
    trained = Counter(word for row in splits["train"] for word in row["text"].split())
    assert (
        min(trained[word] for rows in splits.values() for row in rows for word in row["text"].split()) >= 20
    )


def test_the_manifests_list_each_clip_once(splits):
    listed = [DEMO / row["audio_filepath"] for rows in splits.values() for row in rows]
    assert sorted(listed) == sorted(DEMO.rglob("*.opus"))


def test_clips_are_audible_unclipped_and_as_long_as_stated(splits):
    for row in [row for rows in splits.values() for row in rows][::15]:
        samples, rate = soundfile.read(DEMO / row["audio_filepath"])
        assert rate == 16_000
        assert samples.shape == (pytest.approx(row["duration"] * rate, abs=16),)
        assert 0.1 < np.abs(samples).max() < 1
