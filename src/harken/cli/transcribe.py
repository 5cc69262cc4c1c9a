"""`harken transcribe`."""

import argparse
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np

from harken.audio.reading import read_clip
from harken.audio.source import Source
from harken.cli.decoding import add_model_arguments, load_recognizer
from harken.cli.options import add_read_options, read_options
from harken.console import console
from harken.data import formats
from harken.data.clips import InputFormat, file_source
from harken.data.folders import audio_files
from harken.data.utterance import Problem
from harken.errors import HarkenError
from harken.files import expand_home

log = logging.getLogger(__name__)


@dataclass
class _Input:
    audio: str | None
    source: Source | None
    id: str | None = None
    error: str | None = None
    language: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="audio files, folders of them, or corpora")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each input")
    parser.add_argument(
        "--nbest", type=int, metavar="N", help="with --json, list the N best texts and scores"
    )
    add_read_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """An input that cannot be read is reported in its turn, and does not stop the others."""
    if arguments.nbest and not arguments.json:
        raise HarkenError("--nbest lists its texts in JSON. Add --json.")
    inputs = [item for name in arguments.audio for item in _expand(name, read_options(arguments))]
    recognizer = load_recognizer(arguments)
    languages = [item.language for item in inputs]
    recognizer.model.require_languages(set(languages), recognizer.search)
    results = recognizer.stream(_clips(inputs, recognizer.input_format), arguments.batch_seconds, languages)
    for item, result in zip(inputs, results, strict=True):
        if item.error:
            console.print(f"Error: {item.error}", style="red")
        elif result.flags:
            log.warning(f"The text of {item.id or item.audio} is {' and '.join(result.flags)}.")
        if arguments.json:
            row = {"audio": item.audio, "text": None if item.error else result.text}
            nbest = list(map(asdict, result.nbest)) if arguments.nbest and not item.error else None
            extras = {"id": item.id, "error": item.error, "flags": result.flags, "nbest": nbest}
            print(json.dumps(row | {key: value for key, value in extras.items() if value}), flush=True)
        elif not item.error:
            print(result.text if len(inputs) == 1 else f"{item.id or item.audio}\t{result.text}", flush=True)
    return 2 if any(item.error for item in inputs) else 0


def _expand(name: str, options: formats.ReadOptions) -> list[_Input]:
    path = expand_home(name)
    if not path.exists():
        raise HarkenError(f"{name} does not exist. Give audio files, a folder of them, or a corpus.")
    if formats.is_corpus(path):
        return [
            _Input(None, None, row.id, str(row))
            if isinstance(row, Problem)
            else _Input(row.source.path, row.source, row.id, language=row.language)
            for row in formats.read(path, options, need_text=False).rows
        ]
    if not path.is_dir():
        return [_Input(name, file_source(path))]
    if found := [_Input(str(file), file_source(file)) for file in audio_files(path)]:
        return found
    raise HarkenError(f"{name} holds no audio files. Give a folder that does.")


def _clips(inputs: list[_Input], wanted: InputFormat) -> Iterator[np.ndarray]:
    """A clip for each input. One that cannot be read gets an `error`, and an empty clip in its place."""
    for item in inputs:
        clip = wanted.silence(0)
        if item.source:
            try:
                clip = wanted.convert(*read_clip(item.source), name=item.source.path)
            except HarkenError as error:
                item.error = str(error)
        yield clip
