"""A user's map from words, phrases or parts of words to what should stand in their place."""

from collections.abc import Callable
from functools import lru_cache

import regex

from harken.text.writing import UNSPACED

_LETTER = rf"(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}\u200c\u200d]"
_WORD_START = rf"(?<!{_LETTER}'?)"
_WORD_END = rf"(?!'?{_LETTER})"


@lru_cache(maxsize=8)
def replacer(pairs: tuple[tuple[str, str], ...], *, fold_case: bool) -> Callable[[str], str]:
    """A function that applies `pairs` in one pass, the longest key first, so that none feeds another."""
    ordered = sorted(pairs, key=lambda pair: (-len(_literal(pair[0])), pair[0]))
    pattern = regex.compile("|".join(f"({_pattern(key, fold_case)})" for key, _ in ordered))
    values = [value for _, value in ordered]
    return lambda text: pattern.sub(lambda match: values[match.lastindex - 1], text)


def _literal(key: str) -> str:
    return key.removeprefix("*").removesuffix("*") if key.strip("*") else key


def _pattern(key: str, fold_case: bool) -> str:
    """A key matches whole words, except on a side where it has a `*` or no letter."""
    literal = regex.escape(_literal(key))
    start = _WORD_START if regex.match(_LETTER, key[0]) else ""
    end = _WORD_END if regex.match(_LETTER, key[-1]) else ""
    return start + (f"(?i:{literal})" if fold_case and key.islower() else literal) + end
