"""What a reader makes of one row of a corpus: an utterance, or a problem."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from harken.audio.source import Source
from harken.audio.urls import redacted

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
shown = _short.repr
"""A value as a message quotes it."""
LABELLED_BY = "labelled_by"
"""The field that marks a row as model-labelled, and names the model."""


@dataclass(frozen=True, slots=True)
class Utterance:
    id: str
    text: str
    source: Source
    file: str
    """The file that holds the row, for messages."""
    line: int
    """Counted from 1."""
    speaker: str | None = None
    language: str | None = None
    prompt: str | None = None
    """Context for a model that takes some, such as names or the sentence before."""
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The row's other fields, such as `gender`, as JSON's values. An empty one is absent."""
    timeline: str | None = field(default=None, kw_only=True)
    """For a row that was cut from a recording with timed text. `timelines.py` writes and reads it."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def labels(self) -> dict[str, Any]:
        """What rows are chosen and grouped by."""
        return {**self.fields, "speaker": self.speaker, "language": self.language, "prompt": self.prompt}

    def problem(self, reason: str, message: str) -> "Problem":
        return Problem(self.file, self.line, self.id, reason, message)


@dataclass(frozen=True, slots=True)
class Problem:
    """Why a row cannot be used."""

    file: str
    line: int
    id: str | None
    reason: str
    """A short, stable name in snake case, by which problems are counted."""
    message: str
    """The field and value, the rule and the remedy."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


@dataclass(frozen=True, slots=True)
class DescribedProblem(Problem):
    """One whose row's labels could be read, so that `--where` can tell whether the row was wanted at all."""

    labels: Mapping[str, Any] = field(hash=False)

    def plain(self) -> Problem:
        return Problem(self.file, self.line, self.id, self.reason, self.message)


class BadRow(Exception):
    """Why the row being read is unusable. The reader, which knows the place, turns it into a `Problem`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def at(self, file: Path | str, line: int, id: str | None = None) -> Problem:
        """A row with no id of its own is named by its audio's address, which may hold a credential."""
        return Problem(
            escaped(str(file)), line, id and escaped(redacted(id)), self.reason, escaped(str(self))
        )


def escaped(text: str) -> str:
    """Text that can be written as UTF-8, even if it came from bytes that were not."""
    return text.encode(errors="backslashreplace").decode()


def examples(items: Iterable[str], most: int = 3) -> str:
    first = list(islice(items, most + 1))
    return ", ".join(first[:most]) + (", ..." if first[most:] else "")
