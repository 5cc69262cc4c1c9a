"""Options that several commands share: how to read a corpus, and how to score."""

import argparse
from pathlib import Path

from harken.data.reading import ReadOptions, Selection
from harken.text.normalizers import NAMES, Normalizer


def add_read_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading a corpus")
    add_selection_options(group)
    group.add_argument(
        "--tier",
        action="append",
        default=[],
        metavar="NAME",
        help="the tier of TextGrid or ELAN files to read, or the language of subtitles; may be repeated",
    )
    group.add_argument(
        "--segment-seconds",
        type=float,
        default=ReadOptions().segment_seconds,
        metavar="S",
        help="join the cues of timed text up to this length (default %(default)g); 0 keeps them apart",
    )
    group.add_argument(
        "--remap",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="replace the prefix OLD of the corpus's paths with NEW; may be repeated",
    )
    group.add_argument(
        "--allow-commands",
        action="store_true",
        help="run the shell commands in a Kaldi wav.scp or a Lhotse recording; only for a corpus you trust",
    )


def read_options(arguments: argparse.Namespace) -> ReadOptions:
    return ReadOptions.parse({key: getattr(arguments, key) for key in ReadOptions.model_fields})


def add_selection_options(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="'FIELD OP VALUE'",
        help="only the rows that meet a condition, such as 'duration < 10' or 'language in de,nl'; "
        "may be repeated",
    )
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N of those rows")


def selection_from(arguments: argparse.Namespace) -> Selection:
    return Selection.parse({"where": arguments.where, "limit": arguments.limit})


def add_by_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        default=[],
        metavar="FIELD[,FIELD]",
        help="also score each value of these fields, such as speaker",
    )


def add_normalizer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--normalizer",
        default="default",
        metavar="NAME",
        help=f"applied to references and hypotheses alike: {', '.join(NAMES)}. "
        "`default` folds case, removes punctuation and tags, and keeps marks and apostrophes",
    )
    parser.add_argument(
        "--replacements",
        type=Path,
        metavar="FILE",
        help='a JSON or YAML map, as in {"ok": "okay"}, applied before the normaliser',
    )


def normalizer_from(arguments: argparse.Namespace) -> Normalizer:
    return Normalizer.named(arguments.normalizer, arguments.replacements)
