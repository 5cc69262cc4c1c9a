from types import SimpleNamespace

import numpy as np
import pytest

from harken.data.splitting import hold_out


class Rows(SimpleNamespace):
    def __len__(self):
        return len(self.seconds)


def rows_of(speakers):
    return Rows(speaker_codes=np.array(speakers), seconds=np.full(len(speakers), 3.0))


def test_twenty_speakers_are_split_by_speaker():
    speakers = np.arange(400) % 20
    held, method = hold_out(rows_of(speakers), 0.1, seed=0)
    assert method == "by speaker (2 of 20)"
    assert not set(speakers[held]) & set(speakers[~held])


@pytest.mark.parametrize("speakers", [np.arange(400) % 19, np.full(400, -1)])
def test_fewer_are_split_by_utterance_and_by_the_seed(speakers):
    held, method = hold_out(rows_of(speakers), 0.1, seed=0)
    assert method.startswith("by utterance")
    assert held.sum() == 40
    assert np.array_equal(held, hold_out(rows_of(speakers), 0.1, seed=0)[0])
    assert not np.array_equal(held, hold_out(rows_of(speakers), 0.1, seed=1)[0])


def test_a_dominant_speaker_stays_in_training():
    rows = rows_of([0] * 1000 + list(range(1, 25)))
    assert not any(hold_out(rows, 0.1, seed)[0][0] for seed in range(30))
