"""What a search adds to the acoustic score of a text: an n-gram model, a bonus for each word, and hot words.

Each is paid out character by character, as a best guess that later characters correct. So the beam keeps
promising starts of words, and a finished text has exactly its true score.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

from harken.decoding.search import Search
from harken.errors import HarkenError
from harken.text.ngrams import NgramModel
from harken.text.normalizers import fold_case_and_punctuation
from harken.text.tokenizers import list_characters
from harken.text.writing import is_unspaced, separate_units

# An unknown word costs the model's `<unk>`, and then its spelling.
_SPELLING = math.log(1 / 30)
_UNKNOWN_GUESS = math.log(1e-6)
_plain = lru_cache(maxsize=2**14)(fold_case_and_punctuation)  # A beam asks for the same few words.


class State(NamedTuple):
    history: Any
    """The n-gram model's state after the finished words."""
    word: str
    """The unfinished one."""
    phrase: str
    """The longest ending of the text that starts some hot word."""
    paid: float


@lru_cache(maxsize=1)
def _read_lm(path: Path, _modified: int) -> tuple[NgramModel, dict[str, float]]:
    """An n-gram model, and the best log-probability that each start of a word can lead to."""
    model = NgramModel(path)
    unigrams = sorted(model.unigrams.items(), key=lambda pair: pair[1])
    return model, {start: score for word, score in unigrams for start in _starts(word.lower())}


class Bias:
    def __init__(self, search: Search, pieces: Sequence[str]) -> None:
        self._search, self._pieces = search, pieces
        if search.lm and not search.lm.is_file():
            raise HarkenError(f"{search.lm} is not a file. Give an ARPA model, such as `harken lm` writes.")
        self._lm: NgramModel | None
        self._lm, self._best = _read_lm(search.lm, search.lm.stat().st_mtime_ns) if search.lm else (None, {})
        hotwords = filter(None, map(fold_case_and_punctuation, search.hotwords))
        self._phrases = {separate_units(text) + " " for text in hotwords}
        self._phrase_starts = {start for phrase in self._phrases for start in _starts(phrase)}
        self._hot = {word for phrase in self._phrases for word in phrase.split()}
        self._hot_starts = {start for word in self._hot for start in _starts(word)}
        alphabet = set("".join(pieces).lower()) | set(fold_case_and_punctuation("".join(pieces))) | {" "}
        if missing := set("".join(self._phrases)) - alphabet:
            raise HarkenError(f"The model cannot write {list_characters(missing)}. Respell those hot words.")

    def start(self) -> State:
        return State(self._lm and self._lm.start(), "", "", 0.0)

    def extend(self, state: State, token: int) -> State:
        for character in self._pieces[token]:
            if (alone := is_unspaced(character)) or self._parts(state.word, character):
                state = self._end_word(state)
            if character != " ":
                state = state._replace(word=state.word + character)
            if alone or character == " ":
                state = self._end_word(state)
        return state

    def total(self, tokens: Sequence[int]) -> float:
        """What a whole text earns."""
        return self.final(reduce(self.extend, tokens, self.start()))

    def guess(self, state: State) -> float:
        word, score = _plain(state.word), state.paid
        if self._lm and word:
            known = self._best.get(state.word.lower()) or self._best.get(word)
            spelling = 0.0 if word in self._hot_starts else _SPELLING * len(word)
            score += self._search.lm_weight * (known or _UNKNOWN_GUESS + spelling) + self._search.word_bonus
        if self._phrases:
            score += self._search.hotword_weight * len(self._match(state.phrase + word))
        return score

    def final(self, state: State) -> float:
        state = self._end_word(state)
        ending = self._lm.finish(state.history) if self._lm else 0.0
        return state.paid + self._search.lm_weight * ending

    def _parts(self, word: str, character: str) -> bool:
        """Whether a hyphen or the like has ended `word`. The n-gram model may know the two as one."""
        longer = word + character
        return not word.isalnum() and " " in _plain(longer) and longer.lower() not in self._best

    def _end_word(self, state: State) -> State:
        history, word, phrase, paid = state
        if not (plain := _plain(word)):
            return State(history, "", phrase, paid)
        if self._lm:
            history, score, known = self._lm.score(history, word)
            if not known:
                score = max(score, _UNKNOWN_GUESS) + (0.0 if plain in self._hot else _SPELLING * len(plain))
            paid += self._search.lm_weight * score + self._search.word_bonus
        if self._phrases:
            text = f"{phrase}{plain} "
            said = next((ending for ending in _endings(text) if ending in self._phrases), " ")
            paid, phrase = paid + self._search.hotword_weight * (len(said) - 1), self._match(text)
        return State(history, "", phrase, paid)

    def _match(self, text: str) -> str:
        """A finished hot word is already paid for, and stays open only if a longer one starts with it."""
        return next((ending for ending in _endings(text) if ending in self._phrase_starts), "")


def _starts(text: str) -> Iterable[str]:
    return (text[:length] for length in range(1, len(text.rstrip(" ")) + 1))


def _endings(text: str) -> Iterable[str]:
    """Those that begin with a word, longest first."""
    return (text[index:] for index in range(len(text)) if index == 0 or text[index - 1] == " ")
