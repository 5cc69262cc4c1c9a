"""`harken compare`."""

import argparse
import json
from pathlib import Path

from harken.cli.score import add_normalizer_options, normalizer_from
from harken.scoring import compare, read_transcripts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A.jsonl", help="one system's output, as for `harken score`")
    parser.add_argument("b", type=Path, metavar="B.jsonl", help="another's, with the same ids and references")
    add_normalizer_options(parser)
    parser.add_argument(
        "--json", action="store_true", help="print `difference` (A less B), `interval` and `p_value`"
    )


def run(arguments: argparse.Namespace) -> int:
    normalizer = normalizer_from(arguments)
    a, b = read_transcripts(arguments.a), read_transcripts(arguments.b)
    result = compare(a, b, normalizer, names=(str(arguments.a), str(arguments.b)))
    print(json.dumps(result.as_dict()) if arguments.json else result)
    return 0
