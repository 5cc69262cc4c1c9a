"""How to decode. Whatever is left unset, the model chooses."""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import Field, PositiveInt

from harken.errors import HarkenError
from harken.spec import Spec

Method = Literal["ctc", "attention", "joint", "rescore"]


class Search(Spec):
    method: Method | None = None
    beam: PositiveInt | None = None
    """1 is greedy."""
    nbest: PositiveInt = 1
    """The most hypotheses to return."""
    ctc_weight: float | None = Field(None, ge=0, le=1)
    """CTC's share of the score in `joint` and `rescore`."""
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None

    def over(self, defaults: "Search") -> Self:
        """These settings, with `defaults` for those that are unset."""
        chosen = defaults.model_dump(exclude_defaults=True) | self.model_dump(exclude_defaults=True)
        if self.beam is None:
            chosen["beam"] = max(chosen.get("beam", 1), chosen.get("nbest", 1))
        return self.parse(chosen)

    def require_only(self, model: str, methods: Collection[Method], settings: Collection[str] = ()) -> None:
        """Refuse what `model` would have to ignore."""
        if self.method not in (None, *methods):
            raise HarkenError(f"{model} has no '{self.method}' search. Choose from: {', '.join(methods)}.")
        if ignored := self.model_dump(exclude_defaults=True).keys() - {"method", "beam", "nbest", *settings}:
            raise HarkenError(f"The search setting '{min(ignored)}' means nothing to {model}. Leave it out.")
        if self.beam and self.nbest > self.beam:
            raise HarkenError(f"A beam of {self.beam} cannot give the {self.nbest} best. Widen the beam.")
