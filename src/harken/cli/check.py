"""`harken check`: audit corpora, and exit with 1 if any row is unusable."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from harken.cli.options import add_read_options, read_options
from harken.data.audit import Audit, audit
from harken.data.audit.report import Report
from harken.data.formats import ReadOptions, splits
from harken.data.formats.manifests import split_of
from harken.errors import HarkenError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="+",
        metavar="DATA",
        help="corpora in any supported format; with --recipe, also overrides such as size=tiny",
    )
    parser.add_argument("--recipe", metavar="NAME", help="also find the rows that this recipe cannot use")
    parser.add_argument("--quick", action="store_true", help="read headers only, and decode no audio")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    add_read_options(parser)


def run(arguments: argparse.Namespace) -> int:
    paths, overrides = _paths_and_overrides(arguments.data, arguments.recipe)
    options = read_options(arguments)
    if arguments.recipe:
        options = _with_recipe(options, arguments.recipe, overrides)
    sets = _named_sets(paths)
    audits = {name: audit(path, options, quick=arguments.quick) for name, path in sets.items()}
    if not any(len(found.corpus) or found.problems for found in audits.values()):
        raise HarkenError(f"There are no rows in {', '.join(paths)}. Give the path of a corpus.")

    recipe_seconds: dict[str, float] = defaultdict(float)
    if arguments.recipe:
        for name in _training_sets(sets):
            audits[name] = _apply_recipe(audits[name], arguments.recipe, overrides, recipe_seconds)
    report = Report(audits, recipe_seconds)
    print(json.dumps(report.as_json()) if arguments.json else "\n".join(report.lines()))
    return 1 if report.problems else 0


def _paths_and_overrides(words: list[str], recipe: str | None) -> tuple[list[str], list[str]]:
    overrides = [word for word in words if "=" in word.partition("/")[0] and not Path(word).exists()]
    paths = [word for word in words if word not in overrides]
    if overrides and not recipe:
        raise HarkenError(f"'{overrides[0]}' is not a file or folder. Overrides need --recipe NAME.")
    if not paths:
        raise HarkenError("Name a corpus to check, as in: harken check train.jsonl --recipe ctc_conformer")
    return paths, overrides


def _named_sets(paths: list[str]) -> dict[str, Path]:
    sets: dict[str, Path] = {}
    for written in paths:
        path = Path(written)
        prefix = f"{written}: " if len(paths) > 1 else ""
        sets |= {prefix + name: split for name, split in splits(path).items()} or {written: path}
    return sets


def _training_sets(sets: dict[str, Path]) -> list[str]:
    """Training filters no dev or test row. If all sets are named as those, the user means them anyway."""
    return [name for name, path in sets.items() if split_of(path.name) in ("train", None)] or list(sets)


def _with_recipe(options: ReadOptions, recipe: str, overrides: list[str]) -> ReadOptions:
    """Add the recipe's own ways of reading. A mistyped recipe shows here, before the audit."""
    from harken.cli.composition import compose_recipe  # It imports torch and Hydra.
    from harken.training.auto import CorpusFacts

    data = compose_recipe([f"recipe={recipe}", *overrides]).resolve(CorpusFacts()).data
    return ReadOptions(
        allow_commands=options.allow_commands or data.allow_commands, remap=(*data.remap, *options.remap)
    )


def _apply_recipe(found: Audit, recipe: str, overrides: list[str], lost: dict[str, float]) -> Audit:
    """Make problems of the rows that the recipe's model cannot use, and add their seconds to `lost`."""
    from harken.cli.recipe_check import unusable_rows  # It imports torch and Hydra.

    if not len(found.corpus):
        return found
    refused = dict(unusable_rows(recipe, overrides, found.corpus))
    usable = np.ones(len(found.corpus), bool)
    for index, problem in refused.items():
        usable[index] = False
        lost[problem.reason] += float(found.corpus.seconds[index])
    return Audit(
        found.corpus.select(usable),
        [*found.problems, *refused.values()],
        found.warnings,
        found.unusable_seconds + float(found.corpus.seconds[~usable].sum()),
    )
