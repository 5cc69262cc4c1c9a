"""The commands that use a model: `transcribe`, `evaluate`, `tune`, `align` and `export`.

Whatever loads torch is imported when a command runs, so that `--help` does without it.
"""

import argparse
import json
import logging
import math
import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import harken
from harken.cli.options import (
    add_by_option,
    add_normalizer_options,
    add_read_options,
    normalizer_from,
    read_options,
)
from harken.console import console
from harken.errors import HarkenError
from harken.files import expand_home
from harken.textfiles import read_lines

log = logging.getLogger(__name__)

_FORMATS = "text", "json", "srt", "vtt", "ctm", "csv", "manifest"
_BY_SUFFIX = {f".{form}": form for form in ("json", "srt", "vtt", "ctm", "csv")} | {".jsonl": "manifest"}


def add_transcribe_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument(
        "audio",
        nargs="+",
        metavar="AUDIO",
        help="audio files, folders of them, or corpora; with --chunk-ms, - is standard input",
    )
    add = parser.add_argument_group("output").add_argument
    add("--format", choices=_FORMATS, help="the default follows --out's suffix, or is text")
    add("--json", dest="format", action="store_const", const="json", help="a line for each input")
    add("--out", type=Path, metavar="PATH", help="a file; for several subtitles, a folder")
    add("--timestamps", action="store_true", help="add word times and confidences to the JSON")
    add("--nbest", type=int, metavar="N", help="add the N best texts and scores to the JSON")
    _add_search_options(parser)
    add_read_options(parser)


def run_transcribe(arguments: argparse.Namespace) -> int:
    from harken.cli.listening import listen, standard_input
    from harken.inference.transcribing import Output, cut, expand, transcribe

    asked = {"words": arguments.timestamps, "confidence": arguments.timestamps, "nbest": arguments.nbest}
    extras = [field for field in asked if asked[field]]
    by_suffix = _BY_SUFFIX.get(arguments.out.suffix.lower()) if arguments.out else None
    form = arguments.format or ("json" if extras and by_suffix in (None, "manifest") else by_suffix or "text")
    if (arguments.nbest and form != "json") or (arguments.timestamps and form in ("text", "csv", "manifest")):
        raise HarkenError(f"--format {form} has no place for what --timestamps or --nbest add. Use --json.")
    if is_live := "-" in arguments.audio:
        inputs, files = (
            [standard_input(arguments.audio, arguments.chunk_ms, form, arguments.nbest)],
            list[Path](),
        )
    else:
        inputs, files = expand(arguments.audio, read_options(arguments))
    output = Output(form, arguments.out, inputs, extras)
    options = _search_options(arguments) | {"timestamps": arguments.timestamps or form == "ctm"}
    recognizer = harken.load(arguments.model, arguments.device, **options)
    output.require_safe([*files, *recognizer.files, *map(expand_home, arguments.hotwords or ())])
    if is_live:
        listen(recognizer, inputs[0], output if arguments.out or form != "text" else None)
        return 0
    if form in ("srt", "vtt", "manifest") and recognizer.model.has_word_times:
        recognizer = recognizer.with_options(timestamps=True)
    if form == "manifest":
        inputs = list(cut(inputs))
    # Lines on the same terminal would tear the bar: several show the progress themselves, and one waits.
    show_bar = len(inputs) == 1 or bool(arguments.out) or not sys.stdout.isatty()
    results = transcribe(recognizer, inputs, arguments.batch_seconds, show_bar)
    output.write(list(results) if len(inputs) == 1 else results, recognizer.name)
    return 2 if any(item.error for item in inputs) else 0


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument("data", type=Path, metavar="DATA", help="a corpus in any supported format")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the hypotheses, score and report")
    parser.add_argument("--json", action="store_true", help="print a score object")
    add_by_option(parser)
    _add_search_options(parser)
    add_normalizer_options(parser)
    add_read_options(parser)


def run_evaluate(arguments: argparse.Namespace) -> int:
    result = harken.evaluate(
        arguments.model,
        arguments.data,
        by=arguments.by,
        out=arguments.out,
        normalizer=arguments.normalizer,
        replacements=arguments.replacements,
        batch_seconds=arguments.batch_seconds,
        device=arguments.device,
        **read_options(arguments).model_dump(exclude_defaults=True),
        **_search_options(arguments),
    )
    print(json.dumps(result.as_dict()) if arguments.json else result)
    return 0


def add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument("data", type=Path, metavar="DEV", help="a dev set whose text the n-grams lack")
    parser.add_argument("--json", action="store_true", help="print lm_weight, word_bonus and a score object")
    _add_search_options(parser)
    add_normalizer_options(parser)
    add_read_options(parser)


def run_tune(arguments: argparse.Namespace) -> int:
    from harken.data.loading.clips import Clips
    from harken.data.sets import read_test_set
    from harken.inference.evaluation import normalizer_for, tune_lm

    if not arguments.lm:
        raise HarkenError("Name the model to tune with --lm FILE.arpa. `harken lm` builds one.")
    normalizer = normalizer_from(arguments)
    recognizer = harken.load(arguments.model, arguments.device, **_search_options(arguments))
    clips = Clips(read_test_set(arguments.data, read_options(arguments)), recognizer.input_format)
    normalizer = normalizer_for(recognizer, clips.corpus, normalizer)
    (weight, bonus), result = tune_lm(recognizer, clips, normalizer, arguments.batch_seconds)
    if arguments.json:
        print(json.dumps({"lm_weight": weight, "word_bonus": bonus, "score": result.as_dict()}))
    else:
        print(f"{result}\nDecode with: --lm {arguments.lm} --lm-weight {weight:g} --word-bonus {bonus:g}")
    return 0


def add_align_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a corpus; a row may be hours long")
    add("--json", action="store_true", help="print a line of JSON for each utterance")
    add("--segments", type=Path, metavar="OUT.jsonl", help="write a manifest of training segments")
    add("--max-seconds", type=_positive_seconds, default=20.0, metavar="S", help="of a segment; default 20")
    add_read_options(parser)


def run_align(arguments: argparse.Namespace) -> int:
    rows = harken.align(
        arguments.model,
        arguments.data,
        segments=arguments.segments,
        max_seconds=arguments.max_seconds,
        on_row=partial(_print_alignment, arguments),
        batch_seconds=arguments.batch_seconds,
        device=arguments.device,
        **read_options(arguments).model_dump(exclude_defaults=True),
    )
    return 2 if any(row.error for row in rows) else 0


def _print_alignment(arguments: argparse.Namespace, row: Any) -> None:
    if row.error:
        console.print(f"Error: {row.error}", style="red")
    if arguments.json:
        record = {key: value for key, value in asdict(row).items() if value or key in ("id", "words")}
        print(json.dumps(record), flush=True)
    elif not arguments.segments:
        for word in row.words or ():
            print(f"{row.id}\t{word.start:.2f}\t{word.end:.2f}\t{word.word}\t{word.confidence:.2f}")


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a model folder or a Hugging Face name")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    parser.add_argument(
        "--to",
        required=True,
        metavar="TARGET",
        help="onnx or sherpa-onnx, for CTC and transducers; ctranslate2 or whisper.cpp, for Whisper; "
        "transformers, for Whisper, a released speech LLM, or a model on a Parakeet or wav2vec2 encoder",
    )
    parser.add_argument(
        "--int8",
        action="store_true",
        help="for onnx, sherpa-onnx and ctranslate2: store the matrices in 8 bits",
    )
    parser.add_argument("--chunk-ms", type=float, metavar="MS", help="for sherpa-onnx: a streaming model")


def run_export(arguments: argparse.Namespace) -> int:
    from harken.inference.export import export

    options: dict[str, Any] = {"int8": True} if arguments.int8 else {}
    if arguments.chunk_ms is not None:
        options["chunk_ms"] = arguments.chunk_ms
    finding = export(arguments.model, arguments.out, arguments.to, **options)
    log.info(f"Wrote {arguments.out}. {finding}")
    return 0


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run folder, a model folder, or the Hugging Face name or folder of a model that writes text",
    )
    parser.add_argument(
        "--batch-seconds",
        type=_positive_seconds,
        default=120.0,
        metavar="S",
        help="audio decoded at a time (default %(default)g); it never changes the text",
    )
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")


def _add_search_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("search").add_argument
    add("--beam", type=int, metavar="N", help="1 is greedy; the default is the model's own")
    add("--method", metavar="NAME", help="joint, rescore, attention, transducer, transducer_ctc or ctc")
    add("--ctc-weight", type=float, metavar="W", help="CTC's share in a search that joins two heads")
    add("--length-penalty", type=float, metavar="P", help="for a decoder; a higher one favours longer texts")
    add("--repetition-penalty", type=float, metavar="P", help="for a decoder; above 1 discourages repeats")
    add("--lm", type=expand_home, metavar="FILE.arpa", help="an n-gram model, for a CTC head or a transducer")
    add(
        "--lm-weight",
        type=float,
        metavar="W",
        help="default 0.5, or the model's; `harken tune` finds the best",
    )
    add("--word-bonus", type=float, metavar="B", help="default 1")
    add("--hotwords", action="append", metavar="A,B", help="phrases to favour, or a file with one a line")
    add("--hotword-weight", type=float, metavar="W", help="the bonus for each of their characters; default 1")
    add("--chunk-ms", type=float, metavar="MS", help="hear the audio as if live, such as in chunks of 320")
    add("--language", metavar="CODE", help="for Whisper; otherwise the row's or the model's; auto detects it")
    add("--task", choices=["transcribe", "translate"], help="for Whisper")
    add("--prompt", metavar="TEXT", help="for Whisper, what was said before; for SLAM-ASR, an instruction")


def _search_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    from harken.decoding.search import Search

    options = {key: value for key in Search.model_fields if (value := vars(arguments).get(key)) is not None}
    if arguments.hotwords:
        options["hotwords"] = [word for given in arguments.hotwords for word in _read_hotwords(given)]
    return options


def _read_hotwords(given: str) -> list[str]:
    if os.path.isfile(path := expand_home(given)):  # noqa: PTH113  Unlike pathlib, it takes any length of name.
        return [line for _, line in read_lines(path)]
    if path.suffix.lower() == ".txt" or ("/" in given and "," not in given):
        raise HarkenError(
            f"--hotwords {given} does not exist. Give a file, or words with commas between them."
        )
    return given.split(",")


def _positive_seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not '{text}'")
