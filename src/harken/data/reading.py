"""One pass over a corpus: how to read it, its rows, and what was learned on the way."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeFloat, PositiveInt, field_validator

from harken.audio import remote
from harken.audio.urls import location_of, redacted, unmirrored, url_of
from harken.data.utterance import DescribedProblem, Problem, Utterance
from harken.spec import Spec
from harken.textfiles import open_unpacked, read_lines

log = logging.getLogger(__name__)

Rows = Iterator[Utterance | Problem]

MAX_TITLE_LINES = 1000
_MOST_NOTES = 20


def _one_or_many(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str) else value


Texts = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]


class Selection(Spec):
    where: Texts = ()
    """Conditions that a row must meet, each as "FIELD OP VALUE"."""
    limit: PositiveInt | None = None
    """How many of those rows to take, from the first on."""


class ReadOptions(Selection):
    allow_commands: bool = False
    """Whether the shell commands in a Kaldi or Lhotse corpus may run."""
    remap: Texts = ()
    """Path prefixes to replace, each as "OLD=NEW". The longest match wins."""
    tier: Texts = ()
    """Of timed text, the tiers or the subtitles' language that hold what was said. A name may have `*`."""
    segment_seconds: NonNegativeFloat = 20.0
    """The length up to which its cues are joined."""

    @field_validator("remap")
    @classmethod
    def _old_and_new(cls, rules: tuple[str, ...]) -> tuple[str, ...]:
        for rule in rules:
            old, _, new = rule.partition("=")
            if redacted(rule) != rule:
                raise ValueError(f"{redacted(rule)!r} holds a credential. Give that in the environment.")
            if not old or not new:
                raise ValueError(f"{rule!r} must be OLD=NEW, two path prefixes, as in /datasets=/mnt/speech.")
        return rules


@dataclass
class Reading:
    """`notes` and `depends_on` are complete once `rows` is exhausted."""

    options: ReadOptions = field(default_factory=ReadOptions)
    need_text: bool = True
    warn: bool = False
    """Whether each note is logged as it comes."""
    rows: Rows = field(default_factory=lambda: iter(()))
    """Every row, in file order, as an utterance or as the reason why it is not one."""
    notes: list[str] = field(default_factory=list)
    """What the user should be told about how the corpus was understood."""
    depends_on: list[Path] = field(default_factory=list)
    """Every file and folder whose change alters the rows. Some may not exist yet."""

    def described(self, problem: Problem, labels: Mapping[str, Any] | None) -> Problem:
        """A reader adds what it knows of an unusable row, which only a selection has a use for."""
        is_of_use = self.options.where and labels is not None
        return DescribedProblem(**asdict(problem), labels=labels or {}) if is_of_use else problem

    def note(self, message: str) -> None:
        if (message := unmirrored(message)) in self.notes or len(self.notes) > _MOST_NOTES:
            return
        self.notes.append(message if len(self.notes) < _MOST_NOTES else "More notes like these are left out.")
        if self.warn:
            log.warning(self.notes[-1])


@dataclass
class File:
    """A file whose format is not yet known, and the start of it, by which the formats tell their own."""

    path: Path

    @cached_property
    def magic(self) -> bytes:
        if url_of(self.path) and not self.path.stat().st_size:  # It stands for a remote shard.
            with remote.naming(url := location_of(self.path)):
                return remote.read_range(url, 0, 512)
        with open_unpacked(self.path) as data:
            return bytes(data.read(512))

    @cached_property
    def top(self) -> list[tuple[int, str]]:
        """The first lines that are not blank, with their numbers."""
        lines = islice(read_lines(self.path, strict=False), MAX_TITLE_LINES + 1)
        return [(number, line[:10_000]) for number, line in lines]
