"""Whether a pretrained output layer's vocabulary is kept, extended or replaced."""

import logging
from collections.abc import Iterable, Sequence
from typing import Literal

from harken.encoders import EncoderSpec
from harken.errors import HarkenError
from harken.text.tokenizers import (
    CharacterTokenizer,
    MergingTokenizer,
    Tokenizer,
    TokenizerSpec,
    has_word_pieces,
    list_characters,
)

log = logging.getLogger(__name__)

HeadChoice = Literal["auto", "keep", "extend", "new"]


def choose_vocabulary(
    spec: TokenizerSpec,
    texts: Iterable[str],
    encoder: EncoderSpec,
    pieces: Sequence[str] | None,
    choice: HeadChoice,
) -> Tokenizer:
    """`pieces` are those of the pretrained layer, if there is one."""
    by_piece = has_word_pieces(pieces or ())
    may_keep = spec.kind == "pretrained" or (spec.kind == "character" and not by_piece)
    if choice in ("keep", "extend") and not (pieces and may_keep):
        raise HarkenError(
            f"model.head={choice} needs an encoder that came with an output layer for this sort of model, "
            "and tokenizer=pretrained. Set those, or model.head=new."
        )
    if spec.kind == "pretrained" and (by_piece or not encoder.fits_characters):
        spec = spec.model_copy(update={"kind": "bpe"})
    trained = spec.train(texts)
    if not (pieces and may_keep) or choice == "new":
        return trained
    return keep_or_extend(pieces, trained, choice) if by_piece else keep_or_replace(pieces, trained, choice)


def keep_or_replace(pieces: Iterable[str], trained: Tokenizer, choice: HeadChoice) -> Tokenizer:
    """The head's characters, in the case of the training text, if they cover it. Otherwise `trained`."""
    needed = set("".join(trained.pieces))
    characters = [piece for piece in pieces if len(piece) == 1]  # The rest are control tokens, such as <unk>.
    cased = [[change(piece) for piece in characters] for change in (str, str.lower, str.upper)]
    closest = min(cased, key=lambda option: len(needed.difference(option)))
    uncovered = needed.difference(closest)
    if not uncovered or choice == "extend":
        return CharacterTokenizer(dict.fromkeys(p for p in [*closest, *sorted(uncovered)] if len(p) == 1))
    log.info(
        f"{_shortfall(uncovered, choice)} So the model gets a new head, as with model.head=new. "
        "Shared tokens keep their weights."
    )
    return trained


def keep_or_extend(pieces: Sequence[str], trained: Tokenizer, choice: HeadChoice) -> Tokenizer:
    """The head's word pieces, and those of `trained` that hold a character which the head lacks.

    They come last, so a word that the head could spell is split as it always was.
    """
    needed = set("".join(trained.pieces))
    text, known = "".join(needed), "".join(pieces)
    # A script with no case may hold a few acronyms.
    in_capitals = text.isupper() and 2 * sum(map(str.isupper, text)) > sum(map(str.isalpha, text))
    if (in_capitals and known.islower()) or (text.islower() and known.isupper()):
        pieces = list(dict.fromkeys(piece.swapcase() for piece in pieces))
    elif in_capitals and known != known.upper():
        log.warning(
            "The training text is all in capitals, which the pretrained model would have to learn, and spell "
            "with many more tokens. Set data.normalizer=default to train on it in lower case."
        )
    if not (uncovered := needed.difference(pieces)):
        return MergingTokenizer(pieces)
    fact, old = _shortfall(uncovered, choice), set(pieces)
    offered = [piece for piece in trained.pieces if piece not in old and uncovered.intersection(piece)]
    extended = MergingTokenizer([*pieces, *offered])
    added = [piece for piece in offered if extended.can_make(piece)]
    log.info(f"{fact} So it gains {len(added)} pieces, as with model.head=extend.")
    return MergingTokenizer([*pieces, *added])


def _shortfall(uncovered: set[str], choice: HeadChoice) -> str:
    fact = f"The pretrained head lacks {list_characters(uncovered)}."
    if choice == "keep":
        raise HarkenError(
            f"{fact} Set model.head=extend or model.head=new, or replace them with "
            "data.normalizer.replacements."
        )
    return fact
