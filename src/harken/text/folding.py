"""The rules of the `default` normaliser. They serve training text too, so they never respell a word."""

import unicodedata

import regex

from harken.text.writing import UNSPACED, collapse_spaces

# NFKC would fold the wide forms too, but it also splits letters such as Thai U+0E33 and Armenian U+0587.
_TYPOGRAPHY = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},
    **{
        ligature: unicodedata.normalize("NFKC", chr(ligature))
        for ligature in range(0xFB00, 0xFB07)  # ff, fi, fl and the like
    },
    **dict.fromkeys(map(ord, "\u2018\u2019\u02bc\u05f3\uff07"), "'"),
    0x200B: " ",  # zero-width space
}
# Soft hyphen, word joiner, byte-order mark and direction marks. The joiners U+200C and U+200D are spelling.
_INVISIBLE = regex.compile(r"[\u00ad\u2060\ufeff\p{Bidi_Control}]")
# Armenian stress and question marks sit on a vowel, and the Hebrew acronym mark between two letters.
_INSIDE_WORDS = regex.compile(r"[\u055b\u055c\u055e\u05f4]")
_BETWEEN_UNSPACED = regex.compile(rf"(?<=[{UNSPACED}])\p{{P}}+(?=[{UNSPACED}])")
_PUNCTUATION = regex.compile(
    rf"""
    (?: (?<=\d)[.,:](?=\d) | (?<=l)\u00b7(?=l) ) (*SKIP)(*FAIL)  # 3.5 and the Catalan l·l stay whole
    | '{{2,}} | (?<=[{UNSPACED}])' | '(?=[{UNSPACED}]) | [^\P{{P}}']
    """,
    regex.VERBOSE,
)
_QUOTATION = regex.compile(r"(?<![^ ])'((?:[^']|(?<=[^ ])'(?=[^ ]))*+)'(?![^ ])")
_LONE_QUOTE = regex.compile(r"(?<![^ ])'(?![^ ])")


def fold_typography(text: str) -> str:
    """One form for what looks and reads the same: composed accents, plain apostrophes, narrow letters."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text).translate(_TYPOGRAPHY))


def fold_case_and_punctuation(text: str) -> str:
    if not text.isascii():
        text = _BETWEEN_UNSPACED.sub("", _INSIDE_WORDS.sub("", text))
        text = text.replace("\u0130", "i")  # `lower` would leave a second dot on the Turkish dotted I.
    # Not `casefold`, which respells the German sharp s and the Greek final sigma.
    text = _drop_quotes(_PUNCTUATION.sub(" ", text.lower()))
    return unicodedata.normalize("NFC", collapse_spaces(text))


def _drop_quotes(text: str) -> str:
    """A mark that opens a word and a later one that closes a word are quotes. Others are apostrophes."""
    num_pairs = "'" in text
    while num_pairs:
        text, num_pairs = _QUOTATION.subn(r" \1 ", text)
    return _LONE_QUOTE.sub(" ", text) if "'" in text else text
