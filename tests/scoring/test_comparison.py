from dataclasses import replace

import numpy as np
import pytest

from harken.errors import HarkenError
from harken.scoring import Transcript, compare, score
from harken.text.normalizers import Normalizer

default = Normalizer()


def system(errors):
    """Ten-word utterances with so many errors each."""
    return [
        Transcript(str(i), "a " * 10, "x " * count + "a " * (10 - count)) for i, count in enumerate(errors)
    ]


def test_a_system_does_not_differ_from_itself_in_any_order():
    transcripts = system(range(10))
    result = compare(transcripts, transcripts[::-1], default)
    assert (result.difference, result.interval, result.p_value) == (0, (0, 0), 1)


def test_pairing_finds_a_small_steady_gain():
    a, b = system([1, 9] * 10), system([0, 9] * 10)
    result, swapped = compare(a, b, default), compare(b, a, default)
    assert result.difference == score(a, default).wer - score(b, default).wer == -swapped.difference == 5
    assert score(a, default).wer_interval[0] < score(b, default).wer
    assert result.interval[0] > 0
    assert result.p_value < 0.01
    assert "B is better" in str(result)
    assert "A is better" in str(swapped)


def test_it_matches_a_plain_paired_bootstrap():
    rng = np.random.default_rng(2)
    a, b = rng.binomial(10, 0.22, 200), rng.binomial(10, 0.2, 200)
    differences = 10 * (a - b)[rng.integers(0, 200, (10_000, 200))].mean(1)
    result = compare(system(a), system(b), default)
    assert result.interval == pytest.approx(np.percentile(differences, [2.5, 97.5]), abs=0.2)
    assert result.p_value == pytest.approx(
        2 * min((differences <= 0).mean(), (differences >= 0).mean()), abs=0.03
    )


def test_two_utterances_prove_nothing():
    assert compare(system([9, 9]), system([0, 0]), default).p_value == 0.5


def test_one_speakers_gain_proves_nothing():
    a, b = system([5] * 10 + [0] * 90), system([0] * 100)
    with_speakers = [replace(transcript, speaker=str(index // 10)) for index, transcript in enumerate(b)]
    assert compare(a, b, default).p_value < 0.05 < compare(a, with_speakers, default).p_value


def test_chinese_is_compared_by_character():
    a, b = ([Transcript("1", "今天天气好", text)] for text in ("今天天汽号", "今天天汽好"))
    result = compare(a, b, default)
    assert (result.metric, result.difference) == ("mixed_error_rate", 20)


def test_references_need_agree_only_once_normalised():
    assert compare([Transcript("1", "Hi!", "hi")], [Transcript("1", "hi", "ho")], default).difference == -100


@pytest.mark.parametrize(
    ("b", "message"),
    [
        ([Transcript("2", "a", "a")], "B lacks 1 of the ids in A: '1'"),
        ([Transcript("1", "a", "a"), Transcript("2", "a", "a")], "A lacks 1 of the ids in B: '2'"),
        ([Transcript("1", "b", "a")], "reference of '1' is 'a' in A but 'b' in B"),
        ([Transcript("1", "a", "a", "bob")], "speaker of '1'"),
        ([Transcript("1", "a", "a")] * 2, "'1' 2 times"),
        ([], "B has no utterances"),
    ],
)
def test_different_test_sets_are_refused(b, message):
    with pytest.raises(HarkenError, match=message):
        compare([Transcript("1", "a", "a", "ann")], b, default)
