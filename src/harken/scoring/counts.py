"""Edit counts. They are integers, so they add up over utterances, sets and processes."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

import jiwer

from harken.text.writing import drop_idle_spaces, has_unspaced_script, separate_units

# The texts are normalised already, so these replace jiwer's slower chains of transforms.
_WORDS = jiwer.ReduceToListOfListOfWords()
_CHARACTERS = jiwer.ReduceToListOfListOfChars()


@dataclass(frozen=True, slots=True)
class Edits:
    """What turns references of `length` units into their hypotheses."""

    length: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        """Errors in percent. As in jiwer, wholly empty references count as one unit, to keep it finite."""
        return 100 * self.errors / max(self.length, 1)

    def __add__(self, other: Self) -> "Edits":
        return Edits(
            self.length + other.length,
            self.substitutions + other.substitutions,
            self.deletions + other.deletions,
            self.insertions + other.insertions,
        )


def word_edits(reference: str, hypothesis: str) -> Edits:
    if reference == hypothesis:
        return Edits(len(reference.split()))
    return _edits(jiwer.process_words(reference, hypothesis, _WORDS, _WORDS))


def aligned_words(reference: str, hypothesis: str) -> tuple[list[tuple[str, str]], Edits]:
    """The words side by side, with an empty one opposite each deletion and insertion."""
    output = jiwer.process_words(reference, hypothesis, _WORDS, _WORDS)
    (said,), (heard,) = output.references, output.hypotheses
    pairs = [
        pair
        for chunk in output.alignments[0]
        for pair in zip_longest(
            said[chunk.ref_start_idx : chunk.ref_end_idx],
            heard[chunk.hyp_start_idx : chunk.hyp_end_idx],
            fillvalue="",
        )
    ]
    return pairs, _edits(output)


def character_edits(reference: str, hypothesis: str) -> Edits:
    reference, hypothesis = drop_idle_spaces(reference), drop_idle_spaces(hypothesis)
    if reference == hypothesis:
        return Edits(len(reference))
    return _edits(jiwer.process_words(reference, hypothesis, _CHARACTERS, _CHARACTERS))


def mixed_edits(reference: str, hypothesis: str) -> Edits:
    """Over characters in scripts without spaces, and words elsewhere."""
    return word_edits(separate_units(reference), separate_units(hypothesis))


def all_edits(reference: str, hypothesis: str) -> tuple[Edits, Edits, Edits]:
    """Word, character and mixed edits."""
    words = word_edits(reference, hypothesis)
    mixed = mixed_edits(reference, hypothesis) if has_unspaced_script(reference + hypothesis) else words
    return words, character_edits(reference, hypothesis), mixed


def _edits(output: jiwer.WordOutput) -> Edits:
    length = output.hits + output.substitutions + output.deletions
    return Edits(length, output.substitutions, output.deletions, output.insertions)
