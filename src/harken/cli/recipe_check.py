"""The part of `harken check` that needs a model."""

from collections.abc import Sequence

from harken.cli.composition import compose_recipe
from harken.data.corpus import Corpus
from harken.data.utterance import Problem
from harken.training.auto import CorpusFacts
from harken.training.preparation import fit_to_corpus


def unusable_rows(recipe: str, overrides: Sequence[str], corpus: Corpus) -> list[tuple[int, Problem]]:
    """The rows that `recipe` would leave out if it trained on `corpus`."""
    composed = compose_recipe([f"recipe={recipe}", *overrides])
    normalizer = composed.resolve(CorpusFacts()).data.normalizer
    if not len(corpus):
        return []
    _, screening = fit_to_corpus(composed.resolve(CorpusFacts.of(corpus, normalizer)), corpus)
    return [(row, item.problem) for row, item in screening.left_out(corpus).items()]
