"""The result of `harken check`, for scripts and for people."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations, islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from harken.audio.urls import location_of
from harken.console import progress_bar
from harken.data.audit import Audit, Overlap, audit, overlap
from harken.data.audit.suspects import Suspect
from harken.data.corpus import Corpus
from harken.data.discovery import splits
from harken.data.reading import ReadOptions
from harken.data.utterance import Problem, examples

_RARE_COUNT, _RARE_SHARE = 10, 1e-3
_MOST_CHARACTERS_SHOWN, _MOST_RARE_SHOWN, _MOST_SUSPECTS_SHOWN = 150, 20, 10


def named_sets(paths: Sequence[Path]) -> dict[str, Path]:
    """A folder that holds several splits gives a set for each."""
    sets: dict[str, Path] = {}
    for path in paths:
        prefix = f"{location_of(path)}: " if len(paths) > 1 else ""
        sets |= {prefix + name: split for name, split in splits(path).items()} or {location_of(path): path}
    return sets


def audit_sets(paths: Sequence[Path], options: ReadOptions, quick: bool) -> dict[str, Audit]:
    return {name: audit(path, options, quick=quick) for name, path in named_sets(paths).items()}


@dataclass(frozen=True)
class Spread:
    min: float
    median: float
    max: float

    @classmethod
    def of(cls, values: np.ndarray) -> Self | None:
        return cls(*np.quantile(values, [0, 0.5, 1]).tolist()) if len(values) else None


class Summary:
    """Figures that describe the usable rows of a corpus. Each dictionary holds counts, the largest first."""

    def __init__(self, corpus: Corpus) -> None:
        is_audio, speed = corpus.sample_rates > 0, corpus.characters_per_second()
        self.utterances = len(corpus)
        self.seconds = float(corpus.seconds.sum())
        self.durations = Spread.of(corpus.seconds)
        self.sample_rates = dict(_count(corpus.sample_rates[is_audio]).most_common())
        self.channels = dict(_count(corpus.array("width")[is_audio]).most_common())  # 1 where one is chosen.
        self.feature_dim = corpus.feature_dim
        self.speakers = len(corpus.speakers)
        self.without_speaker = int(np.count_nonzero(corpus.speaker_codes < 0))
        self.fields = corpus.field_counts
        self.characters = _count_characters(corpus)
        self.characters_per_second = Spread.of(speed[speed > 0])  # Of the rows that have a transcript.

    def as_json(self) -> dict[str, Any]:
        return {key: asdict(fact) if isinstance(fact, Spread) else fact for key, fact in vars(self).items()}


def _count(values: np.ndarray) -> Counter[int]:
    counts = np.bincount(values)
    return Counter({value: int(counts[value]) for value in np.flatnonzero(counts).tolist()})


def _count_characters(corpus: Corpus) -> dict[str, int]:
    counts: Counter[int] = Counter()
    texts = corpus.texts()
    while batch := list(islice(texts, 4096)):
        counts += _count(np.frombuffer("".join(batch).encode("utf-32-le"), "<u4"))
    return {chr(code): count for code, count in counts.most_common()}


@dataclass(frozen=True)
class SetOverlap:
    sets: tuple[str, str]
    audio: list[tuple[str, str]]
    """The ids of rows with the same audio."""
    speakers: list[str]


class Report:
    """Audits of named sets. `recipe_seconds` is the audio that a recipe's model cannot use, by reason."""

    def __init__(self, audits: Mapping[str, Audit], recipe_seconds: Mapping[str, float]) -> None:
        self.recipe_seconds = dict(recipe_seconds)
        self.corpora = [found.corpus for found in audits.values() if len(found.corpus)]
        self.suspects: list[Suspect] | None = None
        """Given a model: every usable row, worst first."""
        with progress_bar("Summing up", None):
            self.sets = {name: Summary(found.corpus) for name, found in audits.items()}
            pairs = combinations(audits, 2)
            overlaps = {(a, b): overlap(audits[a].corpus, audits[b].corpus) for a, b in pairs}
        self.utterances = sum(summary.utterances for summary in self.sets.values())
        self.seconds = sum(summary.seconds for summary in self.sets.values())
        self.unusable_seconds = sum(found.unusable_seconds for found in audits.values())
        self.problems: list[Problem] = [problem for found in audits.values() for problem in found.problems]
        self.warnings: list[str] = [
            f"{name}: {warning}" if len(audits) > 1 else warning
            for name, found in audits.items()
            for warning in found.warnings
        ]
        self.overlap: list[SetOverlap] = []
        for (a, b), shared in overlaps.items():
            self.overlap.append(SetOverlap((a, b), [(x.id, y.id) for x, y in shared.audio], shared.speakers))
            self.warnings += _overlap_warnings(a, b, shared)

    def as_json(self) -> dict[str, Any]:
        return {
            "utterances": self.utterances,
            "seconds": self.seconds,
            "unusable_seconds": self.unusable_seconds,
            "recipe_seconds": self.recipe_seconds,
            "problems": [asdict(problem) for problem in self.problems],
            "warnings": self.warnings,
            "sets": {name: summary.as_json() for name, summary in self.sets.items()},
            "overlap": [asdict(shared) for shared in self.overlap],
            **({} if self.suspects is None else {"suspects": [row.as_json() for row in self.suspects]}),
        }

    def __repr__(self) -> str:
        """The problems come first, so that however many there are, the totals stay on the screen."""
        sections = [
            [str(problem) for problem in self.problems],
            *([name, *_describe(summary)] for name, summary in self.sets.items()),
            [f"Warning: {warning}" for warning in self.warnings],
            list(self._worst_suspects()),
            list(self._totals()),
        ]
        return "\n\n".join("\n".join(map(_printable, section)) for section in sections if section)

    def _worst_suspects(self) -> Iterator[str]:
        if self.suspects is None:
            return
        differing = [row for row in self.suspects if row.reason != "agrees"]
        yield f"The model hears other words in {len(differing):,} of {_counted(len(self.suspects), 'row')}."
        for row in differing[:_MOST_SUSPECTS_SHOWN]:
            yield from (str(row), f"  text:  {row.text}", f"  heard: {row.heard}")

    def _totals(self) -> Iterator[str]:
        if self.overlap and not any(shared.audio for shared in self.overlap):
            yield "The sets share no audio."
        usable = f"{_counted(self.utterances, 'usable row')} ({_time(self.seconds)})"
        if not self.problems:
            yield f"{usable} and no problems."
            return
        lost = f" ({_time(self.unusable_seconds)} or more)" if self.unusable_seconds else ""
        yield f"{usable} and {_counted(len(self.problems), 'problem')}{lost}:"
        for reason, count in Counter(problem.reason for problem in self.problems).most_common():
            seconds = self.recipe_seconds.get(reason)
            lost = "" if seconds is None else f" ({_time(seconds)}, for this recipe)"
            yield f"  {count:>7,}  {reason}{lost}"


def _overlap_warnings(a: str, b: str, shared: Overlap) -> Iterator[str]:
    if shared.audio:
        pairs = examples(f"{x.place} = {y.place}" for x, y in shared.audio)
        yield (
            f"{a} and {b} share the audio of {_counted(len(shared.audio), 'row')} ({pairs}). "
            "If one is for training and the other for scoring, remove those rows from the training set."
        )
    if shared.speakers:
        yield (
            f"{a} and {b} share {_counted(len(shared.speakers), 'speaker')} ({examples(shared.speakers)}). "
            "Scores on voices heard in training are better than on new ones."
        )


def _describe(summary: Summary) -> Iterator[str]:
    unknown = f", and {_counted(summary.without_speaker, 'row')} with none" if summary.without_speaker else ""
    facts = {
        "usable": f"{_counted(summary.utterances, 'row')}, {_time(summary.seconds)}",
        "seconds a row": _spread(summary.durations),
        "rates": ", ".join(f"{rate:,} Hz ({count:,})" for rate, count in summary.sample_rates.items()),
        "channels": ", ".join(f"{channels} ({count:,})" for channels, count in summary.channels.items()),
        "features": f"{summary.feature_dim} wide" if summary.feature_dim else "",
        "speakers": f"{summary.speakers:,}{unknown}" if summary.speakers else "not given",
        "other fields": examples((f"{name} ({count:,})" for name, count in summary.fields.items()), 30),
        "characters a second": _spread(summary.characters_per_second),
        "characters": _alphabet(summary.characters),
    }
    yield from (f"  {label:<21}{fact}" for label, fact in facts.items() if fact)
    limit = min(_RARE_COUNT, _RARE_SHARE * sum(summary.characters.values()))
    rare = [(character, count) for character, count in reversed(summary.characters.items()) if count <= limit]
    for index, (character, count) in enumerate(rare[:_MOST_RARE_SHOWN]):
        name = unicodedata.name(character, repr(character))
        yield f"  {'' if index else 'rare':<21}U+{ord(character):04X} {name} ({count})"
    if len(rare) > _MOST_RARE_SHOWN:
        yield f"  {'':<21}and {len(rare) - _MOST_RARE_SHOWN:,} more, which --json lists"


def _alphabet(characters: Mapping[str, int]) -> str:
    commonest = "".join(sorted(list(characters)[:_MOST_CHARACTERS_SHOWN]))
    more = " ..." if len(characters) > _MOST_CHARACTERS_SHOWN else ""
    return f"{len(characters):,}: [{commonest}]{more}" if characters else ""


def _spread(spread: Spread | None) -> str:
    return f"{spread.min:.2f} to {spread.max:.2f}, median {spread.median:.2f}" if spread else ""


def _time(seconds: float) -> str:
    return f"{seconds / 3600:,.2f} h" if seconds >= 360 else f"{seconds:.1f} s"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _printable(line: str) -> str:
    """Show a corpus's line breaks, escape codes and invisible characters instead of obeying them."""
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
