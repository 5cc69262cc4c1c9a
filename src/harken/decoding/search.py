"""What every search takes and returns. Whatever option is left unset, the model chooses."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from harken.spec import Spec

NEEDS = {"lm_weight": "lm", "word_bonus": "lm", "hotword_weight": "hotwords"}
"""The options that mean nothing without another."""
_BIASED_BEAM = 32


class Search(Spec):
    method: str | None = None
    """A name in `SEARCHES`."""
    beam: PositiveInt | None = None
    """1 is greedy."""
    nbest: PositiveInt = 1
    """The most hypotheses to return."""
    ctc_weight: float | None = Field(None, ge=0, le=1)
    """CTC's share of the score in `joint`, `rescore` and `transducer_ctc`."""
    length_penalty: float | None = Field(None, ge=-10, le=10)
    """A text's log-probability is divided by its length to this power. A higher one favours longer texts."""
    repetition_penalty: PositiveFloat | None = None
    """Multiplies the log-probability of a token that the text already holds."""
    lm: Path | None = None
    """An n-gram model of words, in the ARPA format."""
    lm_weight: NonNegativeFloat = 0.5
    word_bonus: float = 1.0
    """Added for each word when there is an `lm`, which would otherwise favour short texts."""
    hotwords: tuple[str, ...] = ()
    hotword_weight: NonNegativeFloat = 1.0
    """Added for each character of a hot word."""
    timestamps: bool = False
    chunk_ms: PositiveFloat | None = None
    """Hears a clip as if it were live, in chunks this long. The encoder must stream."""
    language: str | None = None
    """`auto` detects it, whatever the row and the model say."""
    task: Literal["transcribe", "translate"] | None = None
    prompt: str | None = None
    """Text for the decoder to read first."""

    @property
    def is_biased(self) -> bool:
        return bool(self.lm or self.hotwords)

    @property
    def chosen(self) -> dict[str, Any]:
        """The options that were given, even at their default values."""
        # A stored file has every option of its day, and so cannot tell a default from a choice.
        is_stored = self.model_fields_set >= {"method", "ctc_weight", "lm_weight", "hotwords", "task"}
        return self.model_dump(exclude_unset=True, exclude_none=True, exclude_defaults=is_stored)

    def updated(self, **options: Any) -> Self:
        """Turning an option off, as with `hotwords=[]`, takes its weights with it."""
        kept = {key: value for key, value in self.chosen.items() if options.get(NEEDS.get(key, ""), True)}
        return self.parse(kept | options)

    def over(self, defaults: "Search") -> Self:
        """These options, with `defaults` for those that are unset."""
        chosen = defaults.chosen | self.chosen
        if self.beam is None:
            least = _BIASED_BEAM if self.is_biased else 1
            chosen["beam"] = max(chosen.get("beam", 1), chosen.get("nbest", 1), least)
        return self.parse(chosen)


class Span(NamedTuple):
    """The frames in which a token is heard."""

    start: int
    stop: int
    probability: float
    """In its best frame."""


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]
    """The tokenizer's ids, with no blank or other private symbol."""
    score: float
    """A log-probability, or a weighted sum of several."""
    flags: tuple[str, ...] = ()
    """`capped` if the search had to end it, and `looping` if it repeats itself. SLAM-ASR has more."""
    spans: tuple[Span, ...] = ()
    """One for each token, when timestamps are asked for."""
    confidence: float | None = None
    """The geometric mean of the tokens' probabilities, from a search that goes token by token."""
    language: str | None = None
    """From a model that is told one, or detects it."""


NBest = list[Hypothesis]
"""One utterance's hypotheses, best first. There is always at least one."""
