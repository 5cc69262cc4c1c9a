"""`harken export`."""

import argparse
import logging
from pathlib import Path

from harken.errors import HarkenError
from harken.files import replacing

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a model folder or a Hugging Face name")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    parser.add_argument("--to", choices=["onnx", "transformers"], required=True)
    parser.add_argument("--int8", action="store_true", help="for onnx: store the matrices in 8 bits")


def run(arguments: argparse.Namespace) -> int:
    """Nothing is left at OUT unless the export agrees with the original."""
    from harken.inference.export.onnx import to_onnx  # These load torch, which `--help` does without.
    from harken.inference.export.transformers import to_transformers
    from harken.inference.model_folder import SavedModel

    out = arguments.out.absolute()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise HarkenError(f"{arguments.out} exists. Name a new or empty folder.")
    if arguments.int8 and arguments.to != "onnx":
        raise HarkenError("--int8 goes with --to onnx. Leave it out.")
    saved = SavedModel.load(arguments.model)
    with replacing(out) as draft:
        draft.mkdir()
        finding = (
            to_onnx(saved, draft, arguments.int8) if arguments.to == "onnx" else to_transformers(saved, draft)
        )
    log.info(f"Wrote {arguments.out}. {finding}")
    return 0
