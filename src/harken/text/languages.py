"""Reads a language's code or name as users and corpora write it."""

from functools import cache


@cache
def language_code(name: str, known: tuple[str, ...]) -> str | None:
    """For any standard code, or a language's name in any language. It is one of `known` if it can be."""
    import langcodes

    try:
        found = langcodes.Language.get(name) if langcodes.tag_is_valid(name) else langcodes.find(name)
    except LookupError:
        return None
    # A distance of 1 takes Bokmål for Norwegian, but no dialect or neighbour for another.
    code = found.language
    return code and (langcodes.closest_supported_match(code, known, max_distance=1) or code)
