"""`harken check`: audit corpora, and exit with 1 if any row is unusable."""

import argparse
import json
from pathlib import Path

import harken
from harken.cli.options import add_read_options, read_options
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
    add = parser.add_argument_group("auditing the labels").add_argument
    add("--model", metavar="MODEL", help="rank the rows by how badly their text and its transcript disagree")
    add("--out", type=Path, metavar="PAGE.html", help="write a page on which to hear the worst")
    add("--normalizer", default="default", metavar="NAME", help="applied to both texts, as in evaluate")
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    add_read_options(parser)


def run(arguments: argparse.Namespace) -> int:
    words = arguments.data
    overrides = [word for word in words if "=" in word.partition("/")[0] and not Path(word).exists()]
    paths = [word for word in words if word not in overrides]
    if overrides and not arguments.recipe:
        raise HarkenError(f"'{overrides[0]}' is not a file or folder. Overrides need --recipe NAME.")
    if not paths:
        raise HarkenError("Name a corpus to check, as in: harken check train.jsonl --recipe ctc_conformer")
    report = harken.check(
        *paths,
        recipe=arguments.recipe,
        overrides=overrides,
        config_dir=arguments.config_dir,
        quick=arguments.quick,
        model=arguments.model,
        out=arguments.out,
        normalizer=arguments.normalizer,
        device=arguments.device,
        **read_options(arguments).model_dump(exclude_defaults=True),
    )
    print(json.dumps(report.as_json()) if arguments.json else report)
    return 1 if report.problems else 0
