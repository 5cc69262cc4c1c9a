"""Recognises the commonest way in which a decoder fails: saying one phrase over and over."""

from collections.abc import Sequence

# Too long a stretch for a spelled word or a telephone number.
_LEAST_TOKENS, _LEAST_TURNS = 16, 4


def loops(tokens: Sequence[int]) -> bool:
    if len(tokens) < _LEAST_TOKENS:
        return False
    for period in range(1, len(tokens) // _LEAST_TURNS + 1):
        stretch, enough = period, max(_LEAST_TOKENS, _LEAST_TURNS * period)
        for earlier, later in zip(tokens, tokens[period:], strict=False):
            stretch = stretch + 1 if earlier == later else period
            if stretch >= enough:
                return True
    return False
