"""The part of `harken check` that needs a model."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from harken.config.auto import CorpusFacts
from harken.config.composition import Overrides, as_overrides, compose_recipe
from harken.data.audit import Audit
from harken.data.audit.report import Report, audit_sets, named_sets
from harken.data.discovery import split_of
from harken.data.reading import ReadOptions
from harken.training.preparation import fit_to_corpus


def check_for_recipe(
    paths: Sequence[Path],
    options: ReadOptions,
    quick: bool,
    name: str,
    overrides: Overrides,
    config_dir: Path | None,
) -> Report:
    """Audit the corpora, and make problems of the rows that the recipe would leave out."""
    recipe = compose_recipe([f"recipe={name}", *as_overrides(overrides)], config_dir)
    data = recipe.resolve().data  # A mistyped setting shows before the audit.
    both = {"remap": (*data.remap, *options.remap), "where": (*data.where, *options.where)}
    options = data.of_split("train").model_copy(update=options.model_dump(exclude_defaults=True) | both)
    audits, lost_seconds = audit_sets(paths, options, quick), defaultdict[str, float](float)
    for key in _training_sets(named_sets(paths)):
        found, corpus = audits[key], audits[key].corpus
        if not len(corpus):
            continue
        experiment = recipe.resolve(CorpusFacts.of(corpus, data.normalizer))
        left_out = fit_to_corpus(experiment, corpus)[1].left_out(corpus)
        for item in left_out.values():
            lost_seconds[item.problem.reason] += item.seconds
        audits[key] = Audit(
            corpus.select(np.isin(np.arange(len(corpus)), list(left_out), invert=True)),
            [*found.problems, *(item.problem for item in left_out.values())],
            found.warnings,
            found.unusable_seconds + sum(item.seconds for item in left_out.values()),
        )
    return Report(audits, lost_seconds)


def _training_sets(sets: dict[str, Path]) -> list[str]:
    """Training filters no dev or test row. If all sets are named as those, the user means them anyway."""
    return [name for name, path in sets.items() if split_of(path.name) in ("train", None)] or list(sets)
