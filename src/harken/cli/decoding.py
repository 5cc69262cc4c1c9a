"""The arguments of every command that runs a model."""

import argparse
import math
from typing import TYPE_CHECKING

import harken

if TYPE_CHECKING:
    from harken.inference.recognizer import Recognizer

_SEARCH_OPTIONS = "method", "beam", "nbest", "ctc_weight", "language", "task"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run folder, a model folder, or the Hugging Face name or folder of a CTC or Whisper model",
    )
    group = parser.add_argument_group("decoding")
    group.add_argument(
        "--batch-seconds",
        type=_positive,
        default=120.0,
        metavar="S",
        help="audio decoded at a time (default %(default)g); a longer clip runs alone, whole",
    )
    group.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    group.add_argument("--beam", type=int, metavar="N", help="1 is greedy; the default is the model's own")
    group.add_argument(
        "--method",
        choices=["ctc", "attention", "joint", "rescore"],
        help="the search, for a model with several",
    )
    group.add_argument("--ctc-weight", type=float, metavar="W", help="CTC's share in joint and rescore")
    group.add_argument("--language", metavar="CODE", help="for Whisper; otherwise the row's, or detected")
    group.add_argument("--task", choices=["transcribe", "translate"], help="for Whisper")


def load_recognizer(arguments: argparse.Namespace) -> "Recognizer":
    search = {key: value for key in _SEARCH_OPTIONS if (value := getattr(arguments, key, None)) is not None}
    return harken.load(arguments.model, arguments.device, **search)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not '{text}'")
