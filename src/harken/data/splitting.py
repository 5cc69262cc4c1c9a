"""Holds a dev set out of the training data."""

import numpy as np

from harken.data.corpus import Corpus
from harken.errors import HarkenError

MIN_SPEAKERS = 20
_MOST_SECONDS = 2 * 3600.0  # More would slow validation and tell no more.


def hold_out(corpus: Corpus, share: float, seed: int) -> tuple[np.ndarray, str]:
    """A mask of the rows to hold out, and a phrase that says how they were chosen."""
    speakers = corpus.speaker_codes
    num_speakers = len(np.unique(speakers[speakers >= 0]))
    by_speaker = num_speakers >= MIN_SPEAKERS
    # Rows with no speaker count as one, since they may well be.
    groups = np.unique(speakers, return_inverse=True)[1] if by_speaker else _clip_codes(corpus)
    seconds = np.bincount(groups, corpus.seconds)
    if len(seconds) < 2:
        raise HarkenError(
            f"{corpus[0].file} has only one usable clip, which cannot be split into a training and a "
            "dev set. Set data.dev."
        )
    wanted = min(share * seconds.sum(), _MOST_SECONDS)
    order = np.random.default_rng(seed).permutation(len(seconds))
    # A speaker who is larger than the whole set is held out only if there is no other kind.
    order = order[np.argsort(seconds[order] > wanted, kind="stable")]
    most = np.clip(np.count_nonzero(seconds <= wanted), 1, len(order) - 1)
    count = min(int(np.searchsorted(np.cumsum(seconds[order]), wanted)) + 1, int(most))
    held = np.isin(groups, order[:count])
    if by_speaker:
        return held, f"by speaker ({count} of {num_speakers})"
    return held, f"by utterance, as there are fewer than {MIN_SPEAKERS} known speakers"


def _clip_codes(corpus: Corpus) -> np.ndarray:
    """Numbers the clips in order. Copies share a number, so that no dev clip is also trained on."""
    _, firsts, codes = np.unique(corpus.array("digest"), return_index=True, return_inverse=True)
    return np.unique(firsts[codes], return_inverse=True)[1]
