"""How to decode. Whatever is left unset, the model chooses."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt

from harken.errors import HarkenError
from harken.spec import Spec

Method = Literal["ctc", "attention", "joint", "rescore"]

CTC_SETTINGS = "lm", "lm_weight", "word_bonus", "hotwords", "hotword_weight", "timestamps"
"""Those that need a CTC head."""
_BIASED_BEAM = 32


class Search(Spec):
    method: Method | None = None
    beam: PositiveInt | None = None
    """1 is greedy."""
    nbest: PositiveInt = 1
    """The most hypotheses to return."""
    ctc_weight: float | None = Field(None, ge=0, le=1)
    """CTC's share of the score in `joint` and `rescore`."""
    lm: Path | None = None
    """An n-gram model of words, in the ARPA format."""
    lm_weight: NonNegativeFloat = 0.5
    word_bonus: float = 1.0
    """Added for each word when there is an `lm`, which would otherwise favour short texts."""
    hotwords: tuple[str, ...] = ()
    hotword_weight: NonNegativeFloat = 1.0
    """Added for each character of a hot word."""
    timestamps: bool = False
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None

    @property
    def is_biased(self) -> bool:
        return bool(self.lm or self.hotwords)

    def over(self, defaults: "Search") -> Self:
        """These settings, with `defaults` for those that are unset."""
        chosen = defaults.model_dump(exclude_defaults=True) | self.model_dump(exclude_defaults=True)
        if self.beam is None:
            chosen["beam"] = max(
                chosen.get("beam", 1), chosen.get("nbest", 1), _BIASED_BEAM if self.is_biased else 1
            )
        return self.parse(chosen)

    def require_only(self, model: str, methods: Collection[Method], settings: Collection[str] = ()) -> None:
        """Refuse what `model` would have to ignore."""
        if self.method not in (None, *methods):
            raise HarkenError(f"{model} has no '{self.method}' search. Choose from: {', '.join(methods)}.")
        if ignored := self.model_dump(exclude_defaults=True).keys() - {"method", "beam", "nbest", *settings}:
            why = ", which has no CTC head" if min(ignored) in CTC_SETTINGS else ""
            raise HarkenError(
                f"The search setting '{min(ignored)}' means nothing to {model}{why}. Leave it out."
            )
        for setting, needs in (("lm_weight", "lm"), ("word_bonus", "lm"), ("hotword_weight", "hotwords")):
            if setting in self.model_dump(exclude_defaults=True) and not getattr(self, needs):
                raise HarkenError(
                    f"The search setting '{setting}' needs '{needs}'. Add that, or leave it out."
                )
        if self.beam and self.nbest > self.beam:
            raise HarkenError(f"A beam of {self.beam} cannot give the {self.nbest} best. Widen the beam.")
