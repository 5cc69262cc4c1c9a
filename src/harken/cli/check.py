"""`harken check`: audit corpora, and exit with 1 if any row is unusable."""

import argparse
import json
from pathlib import Path

from harken.cli.options import add_read_options, read_options
from harken.data.audit import audit
from harken.data.audit.report import Report
from harken.data.formats import splits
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
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="a folder with recipes of your own")
    parser.add_argument("--quick", action="store_true", help="read headers only, and decode no audio")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    add_read_options(parser)


def run(arguments: argparse.Namespace) -> int:
    paths, overrides = _paths_and_overrides(arguments.data, arguments.recipe)
    options = read_options(arguments)
    recipe = None
    if arguments.recipe:
        from harken.cli.recipe_check import RecipeCheck  # It imports torch and Hydra.

        recipe = RecipeCheck(arguments.recipe, overrides, arguments.config_dir)
        options = recipe.read_options(options)
    sets = _named_sets(paths)
    audits = {name: audit(path, options, quick=arguments.quick) for name, path in sets.items()}
    if not any(len(found.corpus) or found.problems for found in audits.values()):
        raise HarkenError(f"There are no rows in {', '.join(paths)}. Give the path of a corpus.")

    if recipe:
        audits |= {name: recipe.apply(audits[name]) for name in _training_sets(sets)}
    report = Report(audits, recipe.lost_seconds if recipe else {})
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
