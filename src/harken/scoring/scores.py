"""The one scorer, behind validation, `evaluate` and `score`: edit counts, and how much they would vary."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from harken.data.selection import as_text, spelling_in, value_of
from harken.errors import HarkenError, suggest
from harken.scoring.transcripts import Transcript
from harken.text.normalizers import Normalizer
from harken.text.writing import drop_optional_spaces, has_unspaced_script, split_units

_NUM_DRAWS = 2_000
_GROUP_FIELDS = "speaker", "language"
# One speaker's errors go together, so speakers are the honest unit; but a few give too coarse an interval.
_MIN_SPEAKERS = 10
_DRAWS_AT_ONCE = 100
_FIRST_BAND = 64
"""The search for an alignment starts this near the diagonal, and widens until the result is exact."""
MAX_CHARACTERS = 1_500_000
"""In one text: about 30 hours of speech. The time to align it grows as its length times its errors."""

Unit = Literal["speaker", "utterance"]
Metric = Literal["wer", "mixed_error_rate"]
METRIC_NAMES = {"wer": "WER", "mixed_error_rate": "Mixed error rate"}


@dataclass(frozen=True, slots=True)
class Edits:
    """What turns references of `length` units into hypotheses. These add up over utterances and sets."""

    length: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        """Errors in percent. As in jiwer, wholly empty references count as one unit, to keep it finite."""
        return 100 * self.errors / max(self.length, 1)

    def __add__(self, other: Self) -> "Edits":
        return Edits(
            self.length + other.length,
            self.substitutions + other.substitutions,
            self.deletions + other.deletions,
            self.insertions + other.insertions,
        )


def count_edits(reference: Sequence[str], hypothesis: Sequence[str]) -> Edits:
    tags = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis, score_hint=_FIRST_BAND))
    return Edits(len(reference), tags["replace"], tags["delete"], tags["insert"])


def side_by_side(reference: list[str], hypothesis: list[str]) -> list[tuple[str, str]]:
    """With an empty word opposite each deletion and insertion."""
    spans = Levenshtein.opcodes(reference, hypothesis, score_hint=_FIRST_BAND)
    return [
        pair
        for _, start, stop, other_start, other_stop in spans.as_list()
        for pair in zip_longest(reference[start:stop], hypothesis[other_start:other_stop], fillvalue="")
    ]


def metric_of(references: Iterable[str]) -> Metric:
    """Hypotheses have no say, or two systems could be measured in different units."""
    return "mixed_error_rate" if any(map(has_unspaced_script, references)) else "wer"


def units(text: str, metric: Metric) -> list[str]:
    return text.split() if metric == "wer" else split_units(text)


def require_alignable(transcripts: Iterable[Transcript]) -> None:
    for row in transcripts:
        if (length := max(len(row.reference), len(row.hypothesis))) > MAX_CHARACTERS:
            raise HarkenError(
                f"The row {row.id!r} has a text of {length:,} characters, and the limit for scoring is "
                f"{MAX_CHARACTERS:,}. Give each recording a row of its own."
            )


@dataclass(frozen=True)
class Score:
    """Rates are in percent, over all the utterances together; intervals cover 95%.

    Each key of `as_dict` is an attribute.
    """

    word_edits: Edits
    characters: Edits
    mixed: Edits
    metric: Metric
    """The rate to lead with, which the references decide."""
    utterances: int
    wer_interval: tuple[float, float]
    mixed_error_rate_interval: tuple[float, float]
    interval_by: Unit
    normalizer: str
    flagged: dict[str, int]
    """How many hypotheses have each flag. They are scored like the others."""
    by: dict[str, dict[str, "Score"]]
    """For each field that was asked for, the score of each value. Rows with no value are under ""."""

    @property
    def wer(self) -> float:
        return self.word_edits.rate

    @property
    def cer(self) -> float:
        return self.characters.rate

    @property
    def mixed_error_rate(self) -> float:
        """Over characters in scripts without spaces and words elsewhere, so it suits any corpus."""
        return self.mixed.rate

    @property
    def words(self) -> int:
        return self.word_edits.length

    @property
    def substitutions(self) -> int:
        return self.word_edits.substitutions

    @property
    def deletions(self) -> int:
        return self.word_edits.deletions

    @property
    def insertions(self) -> int:
        return self.word_edits.insertions

    def as_dict(self) -> dict[str, Any]:
        """The score object of `--json` and `results.json`."""
        by = {field: {k: part.as_dict() for k, part in parts.items()} for field, parts in self.by.items()}
        return {
            "wer": self.wer,
            "cer": self.cer,
            "mixed_error_rate": self.mixed_error_rate,
            "metric": self.metric,
            "wer_interval": list(self.wer_interval),
            "mixed_error_rate_interval": list(self.mixed_error_rate_interval),
            "interval_by": self.interval_by,
            "substitutions": self.substitutions,
            "deletions": self.deletions,
            "insertions": self.insertions,
            "words": self.words,
            "utterances": self.utterances,
            "normalizer": self.normalizer,
            "flagged": self.flagged,
        } | ({"by": by} if by else {})

    def __str__(self) -> str:
        edits, (low, high) = self.mixed, self.mixed_error_rate_interval
        name, unit = METRIC_NAMES[self.metric], "words" if self.metric == "wer" else "characters and words"
        flagged = "".join(f"; {count:,} {flag}" for flag, count in self.flagged.items())
        groups = "".join(
            f"\n  {field} {value or '(none)'}: {part}"
            for field, parts in self.by.items()
            for value, part in parts.items()
        )
        return (
            f"{name} {edits.rate:.2f}% (95% interval {low:.2f} to {high:.2f}, by {self.interval_by}), "
            f"CER {self.cer:.2f}%; {edits.substitutions:,} substituted, {edits.deletions:,} deleted, "
            f"{edits.insertions:,} inserted of {edits.length:,} {unit} in {self.utterances:,} "
            f"utterance{'' if self.utterances == 1 else 's'}{flagged}; normaliser {self.normalizer}{groups}"
        )


def group_fields(by: str | Sequence[str], others: Iterable[str] = ()) -> list[str]:
    """The fields that `by` names, in a list or with commas between them. `others` are those the rows have."""
    fields = [field.strip() for field in (by.split(",") if isinstance(by, str) else by)]
    known = {*_GROUP_FIELDS, *others} if fields else set()
    for field in fields:
        if not spelling_in(known, field):
            raise HarkenError(f"Scores cannot be grouped by '{field}'. {suggest(field, known)}")
    return fields


def score(transcripts: Sequence[Transcript], normalizer: Normalizer, by: Sequence[str] = ()) -> Score:
    """Score every transcript, after `normalizer` on both sides. Their order has no effect."""
    if not transcripts:
        raise HarkenError("There are no utterances to score. Give at least one.")
    require_alignable(transcripts)
    fields = group_fields(by, (name for row in transcripts for name in row.fields))
    references = [normalizer(transcript.reference) for transcript in transcripts]
    metric = metric_of(references)
    words = characters = mixed = Edits()
    counts = np.empty((2, len(transcripts), 2), np.int64)  # (word or mixed, utterance, errors or length)
    for row, transcript in enumerate(transcripts):
        texts = references[row], normalizer(transcript.hypothesis)
        by_word = count_edits(*map(str.split, texts))
        if metric == "wer":
            by_unit, by_character = by_word, count_edits(*texts)
        else:
            by_unit = count_edits(*map(split_units, texts))
            by_character = count_edits(*map(drop_optional_spaces, texts))
        words, characters, mixed = words + by_word, characters + by_character, mixed + by_unit
        counts[:, row] = (by_word.errors, by_word.length), (by_unit.errors, by_unit.length)
    speakers = [transcript.speaker for transcript in transcripts]
    word_blocks, mixed_blocks = Blocks.of(counts[0], speakers), Blocks.of(counts[1], speakers)
    return Score(
        word_edits=words,
        characters=characters,
        mixed=mixed,
        metric=metric,
        utterances=len(transcripts),
        wer_interval=central_95(word_blocks.resample(_NUM_DRAWS)),
        mixed_error_rate_interval=central_95(mixed_blocks.resample(_NUM_DRAWS)),
        interval_by=word_blocks.unit,
        normalizer=normalizer.label,
        flagged=dict(sorted(Counter(flag for row in transcripts for flag in row.flags).items())),
        by={field: _score_groups(transcripts, normalizer, field) for field in fields},
    )


def _score_groups(transcripts: Sequence[Transcript], normalizer: Normalizer, field: str) -> dict[str, Score]:
    groups = defaultdict(list)
    for transcript in transcripts:
        groups[as_text(value_of(transcript.labels, field))].append(transcript)
    return {value: score(groups[value], normalizer) for value in sorted(groups)}


@dataclass(frozen=True)
class Blocks:
    """The parts of a test set that are drawn whole."""

    unit: Unit
    counts: NDArray[np.int64]  # (blocks, 2): errors, reference length

    @classmethod
    def of(cls, counts: NDArray[np.int64], speakers: Sequence[str | None]) -> "Blocks":
        """Group the utterances' `counts` by speaker, if each has one and there are enough."""
        rows = {speaker: row for row, speaker in enumerate(dict.fromkeys(speakers))}
        if None in rows or len(rows) < _MIN_SPEAKERS:
            return cls("utterance", counts)
        totals = np.zeros((len(rows), 2), np.int64)
        np.add.at(totals, [rows[speaker] for speaker in speakers], counts)
        return cls("speaker", totals)

    def resample(self, num_draws: int) -> NDArray[np.float64]:
        """The error rates, in percent, of test sets drawn with replacement."""
        # Blocks with equal counts are interchangeable, so it is enough to draw how many of each sort are
        # taken. The cost then hardly grows with the test set, and the order of its rows has no effect.
        sorts, frequencies = np.unique(self.counts, axis=0, return_counts=True)
        shares = frequencies / len(self.counts)
        generator = np.random.default_rng(0)
        errors, lengths = np.concatenate(
            [
                generator.multinomial(len(self.counts), shares, min(_DRAWS_AT_ONCE, num_draws - done)) @ sorts
                for done in range(0, num_draws, _DRAWS_AT_ONCE)
            ]
        ).T
        return 100 * errors / np.maximum(lengths, 1)


def central_95(rates: NDArray[np.float64]) -> tuple[float, float]:
    low, high = np.percentile(rates, [2.5, 97.5])
    return float(low), float(high)
