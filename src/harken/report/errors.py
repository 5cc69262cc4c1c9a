"""Where the errors are: by speaker, by duration, by word and by utterance."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from harken.scoring import Transcript
from harken.scoring.counts import Edits, aligned_words
from harken.text.normalizers import Normalizer
from harken.text.writing import separate_units

_DURATION_EDGES = 1, 2, 4, 8, 16, 32


@dataclass(frozen=True)
class Difference:
    """One utterance. In a pair, an empty side is a word that was missed or added."""

    transcript: Transcript
    seconds: float
    pairs: list[tuple[str, str]]
    edits: Edits

    @classmethod
    def of(cls, transcript: Transcript, seconds: float, normalizer: Normalizer) -> "Difference":
        texts = (separate_units(normalizer(text)) for text in (transcript.reference, transcript.hypothesis))
        return cls(transcript, seconds, *aligned_words(*texts))


@dataclass(frozen=True)
class Group:
    name: str
    utterances: int
    edits: Edits


def by_speaker(differences: Sequence[Difference]) -> list[Group]:
    """Worst first."""
    named = ((row.transcript.speaker, row) for row in differences if row.transcript.speaker)
    return sorted(_groups(named), key=lambda group: -group.edits.rate)


def by_duration(differences: Sequence[Difference]) -> list[Group]:
    def band(seconds: float) -> str:
        index = int(np.searchsorted(_DURATION_EDGES, seconds, side="right"))
        if index == len(_DURATION_EDGES):
            return f"over {_DURATION_EDGES[-1]} s"
        return f"{(0, *_DURATION_EDGES)[index]} to {_DURATION_EDGES[index]} s"

    return _groups((band(row.seconds), row) for row in sorted(differences, key=lambda row: row.seconds))


def confusions(differences: Sequence[Difference]) -> Counter[tuple[str, str]]:
    return Counter(pair for row in differences for pair in row.pairs if pair[0] != pair[1])


def _groups(named: Iterable[tuple[str, Difference]]) -> list[Group]:
    members = defaultdict(list)
    for name, row in named:
        members[name].append(row.edits)
    return [Group(name, len(edits), sum(edits, Edits())) for name, edits in members.items()]
