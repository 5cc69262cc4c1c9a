"""What a reader makes of one row of a corpus: an utterance, or a problem."""

from dataclasses import dataclass

from harken.audio.source import Source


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
