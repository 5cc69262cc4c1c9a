"""`harken align`."""

import argparse
import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from harken.cli.decoding import add_model_arguments, load_recognizer, positive_seconds
from harken.cli.options import add_read_options, read_options
from harken.console import console, progress_bar
from harken.data import formats
from harken.data.manifest import ManifestLines
from harken.data.utterance import Problem
from harken.errors import HarkenError
from harken.files import replacing

_LEAST_SEGMENT_SECONDS = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("data", type=Path, metavar="DATA", help="a corpus; a row may be hours long")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each utterance")
    parser.add_argument(
        "--segments", type=Path, metavar="OUT.jsonl", help="write a manifest of training segments"
    )
    parser.add_argument(
        "--max-seconds",
        type=positive_seconds,
        default=20.0,
        metavar="S",
        help="of a segment (default %(default)g)",
    )
    add_read_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """A row that cannot be aligned is reported, and does not stop the others."""
    from harken.inference.aligning import Aligner, cut  # Loads torch, which `--help` does without.

    out, failed = arguments.segments, False
    if arguments.max_seconds < _LEAST_SEGMENT_SECONDS:
        raise HarkenError(
            f"--max-seconds must be at least {_LEAST_SEGMENT_SECONDS:g}, to hold a word or two."
        )
    rows = list(formats.read(arguments.data, read_options(arguments)).rows)
    if out and out.exists() and any(out.samefile(file) for file in {row.file for row in rows}):
        raise HarkenError(f"--segments {out} is the corpus itself. Choose another name.")
    recognizer = load_recognizer(arguments, timestamps=True)
    aligner = Aligner(recognizer, arguments.batch_seconds)
    with ExitStack() as stack:
        advance = stack.enter_context(progress_bar("Aligning", len(rows), show=bool(out)))
        if out:
            manifest, lines = (
                stack.enter_context(stack.enter_context(replacing(out)).open("w", encoding="utf-8")),
                ManifestLines(out),
            )
        for row in rows:
            advance(1)
            try:
                if isinstance(row, Problem):
                    raise HarkenError(row.message)
                words, seconds = aligner.align(recognizer.input_format.blocks(row.source), row.text)
            except HarkenError as error:
                failed = True
                console.print(f"Error: {row.file}:{row.line}: {error}", style="red")
                if arguments.json:
                    print(json.dumps({"id": row.id, "words": None, "error": str(error)}), flush=True)
                continue
            if out:
                segments = cut(row, words, seconds, arguments.max_seconds)
                manifest.writelines(lines.line(segment, confidence=mean) for segment, mean in segments)
            if arguments.json:
                print(json.dumps({"id": row.id, "words": list(map(asdict, words))}), flush=True)
            elif not out:
                for word in words:
                    print(f"{row.id}\t{word.start:.2f}\t{word.end:.2f}\t{word.word}\t{word.confidence:.2f}")
    return 2 if failed else 0
