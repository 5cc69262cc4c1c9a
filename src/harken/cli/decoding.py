"""The arguments of every command that runs a model."""

import argparse
import math


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder or a model folder")
    group = parser.add_argument_group("decoding")
    group.add_argument(
        "--batch-seconds",
        type=_positive,
        default=120.0,
        metavar="S",
        help="audio decoded at a time (default %(default)g); a longer clip runs alone, whole",
    )
    group.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not '{text}'")
