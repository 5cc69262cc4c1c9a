"""Decodes a corpus for scoring. Validation, the test after training and `harken evaluate` all use this."""

import numpy as np

from harken import ranks
from harken.console import progress_bar
from harken.data.clips import Clips
from harken.inference.recognizer import Recognizer
from harken.scoring import Transcript


def decode_corpus(
    recognizer: Recognizer, clips: Clips, batch_seconds: float, show_bar: bool = False
) -> list[Transcript]:
    """A transcript for every row, in order. Ranks share the work, and each gets the whole result."""
    corpus = clips.corpus
    rank, num_ranks = ranks.position()
    rows = np.argsort(-corpus.seconds, kind="stable")[rank::num_ranks].tolist()
    texts = {}
    with progress_bar("Decoding", len(rows), show=show_bar) as advance:
        for row, result in zip(rows, recognizer.stream(map(clips.read, rows), batch_seconds), strict=True):
            texts[row] = result.text
            advance(1)
    texts = dict(ranks.gather(list(texts.items())))
    return [
        Transcript(utterance.id, utterance.text, texts[row], utterance.speaker)
        for row, utterance in enumerate(corpus)
    ]
