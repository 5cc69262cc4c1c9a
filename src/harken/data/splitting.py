"""Holds a dev set out of the training data."""

import numpy as np

from harken.data.corpus import Corpus
from harken.errors import HarkenError

MIN_SPEAKERS = 20
_MOST_SECONDS = 2 * 3600.0  # More would slow validation and tell no more.


def hold_out(corpus: Corpus, share: float, seed: int) -> tuple[np.ndarray, str]:
    """A mask of the rows to hold out, and a phrase that says how they were chosen."""
    if len(corpus) < 2:
        raise HarkenError("One utterance cannot be split into a training and a dev set. Set data.dev.")
    speakers = corpus.speaker_codes
    num_speakers = len(np.unique(speakers[speakers >= 0]))
    by_speaker = num_speakers >= MIN_SPEAKERS
    # Rows with no speaker count as one, since they may well be.
    groups = np.unique(speakers, return_inverse=True)[1] if by_speaker else np.arange(len(corpus))
    seconds = np.bincount(groups, corpus.seconds)
    wanted = min(share * seconds.sum(), _MOST_SECONDS)
    order = np.random.default_rng(seed).permutation(len(seconds))
    order = order[
        np.argsort(seconds[order] > wanted, kind="stable")
    ]  # One large speaker must not be the set.
    count = min(int(np.searchsorted(np.cumsum(seconds[order]), wanted)) + 1, len(order) - 1)
    held = np.isin(groups, order[:count])
    if by_speaker:
        return held, f"by speaker ({count} of {num_speakers})"
    return held, f"by utterance, as there are fewer than {MIN_SPEAKERS} known speakers"
