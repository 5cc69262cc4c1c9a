"""What a recognizer returns for a clip."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from harken.decoding.hypothesis import NBest
from harken.text.tokenizers import Tokenizer


@dataclass(frozen=True)
class Alternative:
    text: str
    score: float


@dataclass(frozen=True)
class Transcription:
    text: str
    flags: tuple[str, ...] = ()
    """`capped` if the search had to end the text, and `looping` if it repeats itself."""
    nbest: tuple[Alternative, ...] = ()
    """Best first, so it starts with `text`."""

    @classmethod
    def of(cls, pieces: Sequence[NBest], tokenizer: Tokenizer, nbest: int) -> Self:
        """Join what was found in the pieces of a clip."""
        joined = [Alternative("", 0.0)]
        for hypotheses in pieces:
            endings = [(tokenizer.decode(found.tokens), found.score) for found in hypotheses]
            longer = [
                Alternative(f"{start.text} {text}".strip(), start.score + score)
                for start in joined
                for text, score in endings
            ]
            joined = sorted(longer, key=lambda alternative: -alternative.score)[:nbest]
        flags = sorted({flag for hypotheses in pieces for flag in hypotheses[0].flags})
        return cls(joined[0].text, tuple(flags), tuple(joined))
