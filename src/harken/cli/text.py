"""The commands that work on text alone, and so start without torch: `score`, `compare` and `lm`."""

import argparse
import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from harken.cli.options import (
    add_by_option,
    add_normalizer_options,
    add_read_options,
    add_selection_options,
    normalizer_from,
    read_options,
    selection_from,
)
from harken.console import progress_bar
from harken.data import discovery
from harken.data.formats import is_manifest_name
from harken.data.formats.jsonl import is_json
from harken.data.listing import is_audio
from harken.data.reading import File
from harken.data.selection import select
from harken.data.utterance import Problem, Utterance
from harken.errors import HarkenError
from harken.files import expand_home, replacing, require_safe_output
from harken.scoring import compare, read_transcripts, score
from harken.scoring.transcripts import select_transcripts
from harken.text.ngrams import END, START, arpa_lines
from harken.text.writing import split_units
from harken.textfiles import read_lines

log = logging.getLogger(__name__)

_CUE_TIMES = re.compile(r"[\d:.,]+ --> \d")
_REFERENCES_HELP = "ids and references, such as Kaldi or trn text, for hypotheses that come without them"


def add_score_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("references", type=Path, nargs="?", metavar="REFERENCES", help=_REFERENCES_HELP)
    add(
        "hypotheses",
        type=Path,
        metavar="HYPOTHESES",
        help="JSON Lines or CSV: id, reference, hypothesis, speaker",
    )
    add_by_option(parser)
    add_selection_options(parser)
    add_normalizer_options(parser)
    parser.add_argument("--json", action="store_true", help="print a score object")


def run_score(arguments: argparse.Namespace) -> int:
    normalizer = normalizer_from(arguments)
    with progress_bar("Scoring", None):
        transcripts = read_transcripts(arguments.hypotheses, arguments.references)
        transcripts = select_transcripts(transcripts, selection_from(arguments), str(arguments.hypotheses))
        result = score(transcripts, normalizer, arguments.by)
        normalizer.report_tags(row.reference for row in transcripts)
    print(json.dumps(result.as_dict()) if arguments.json else result)
    return 0


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="one system's output, as for `harken score`")
    parser.add_argument("b", type=Path, metavar="B", help="another's, with the same ids and references")
    parser.add_argument("--references", type=Path, metavar="FILE", help=_REFERENCES_HELP)
    add_selection_options(parser)
    add_normalizer_options(parser)
    parser.add_argument(
        "--json", action="store_true", help="print `difference` (A less B), `interval` and `p_value`"
    )


def run_compare(arguments: argparse.Namespace) -> int:
    normalizer = normalizer_from(arguments)
    with progress_bar("Comparing", None):
        a, b = (read_transcripts(path, arguments.references) for path in (arguments.a, arguments.b))
        chosen = select_transcripts(a, selection_from(arguments), str(arguments.a))
        others = {row.id for row in a} - {row.id for row in chosen}
        a, b = chosen, [row for row in b if row.id not in others]
        result = compare(a, b, normalizer, names=(str(arguments.a), str(arguments.b)))
        normalizer.report_tags(row.reference for row in a)
    print(json.dumps(result.as_dict()) if arguments.json else result)
    return 0


def add_lm_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "text", type=expand_home, metavar="TEXT", help="a text file with a sentence a line, or a corpus"
    )
    parser.add_argument("out", type=expand_home, metavar="OUT.arpa", help="the model to write")
    parser.add_argument("--order", type=int, choices=range(2, 7), default=3, help="default %(default)s")
    add_normalizer_options(parser)
    add_read_options(parser)


def run_lm(arguments: argparse.Namespace) -> int:
    if arguments.out.suffix.lower() != ".arpa" or arguments.out.is_dir():
        raise HarkenError(f"The output, {arguments.out}, must be a file whose name ends in .arpa.")
    require_safe_output(arguments.out, [arguments.text, arguments.replacements])
    with suppress(MemoryError):  # Only after this block are the counts freed.
        _build_lm(arguments)
        return 0
    raise HarkenError(
        f"The n-grams of {arguments.text} do not fit in memory. Give less text or a lower --order, or build "
        "the model with KenLM's lmplz, which works on disk."
    )


def _build_lm(arguments: argparse.Namespace) -> None:
    normalizer, path, out = normalizer_from(arguments), arguments.text, arguments.out
    with progress_bar("Building the n-gram model", None) as advance:
        if _is_plain_text(path):
            lines = _plain_text(path)
            texts = list(select(lines, selection_from(arguments), lambda line, _: {"text": line}, str(path)))
        else:
            texts = list(_transcripts(arguments))
        sentences = []
        normalizer.report_tags(texts)
        for text in texts:
            advance(1)
            if words := [
                sys.intern(word) for word in split_units(normalizer(text)) if word not in (START, END)
            ]:
                sentences.append(words)
        if not sentences:
            raise HarkenError(f"{path} holds no words. Give a text file with a sentence on each line.")
        advance(0, "smoothing")
        with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="\n") as stream:
            stream.writelines(line + "\n" for line in arpa_lines(sentences, arguments.order))
    log.info(f"Wrote {out}, from {sum(map(len, sentences)):,} words in {len(sentences):,} sentences.")


def _is_plain_text(path: Path) -> bool:
    """Whatever its name, unless it is a corpus. One that starts by naming recordings is, even if broken."""
    if not path.is_file():
        return path.exists() and not path.is_dir()  # A pipe.
    top = [re.split(r'[\s,;|"]', line) for _, line in File(path).top[:2]]
    if (
        is_manifest_name(path.name)
        or is_json(path)
        or is_audio(path.name)
        or (top and all(any(map(is_audio, words)) for words in top))
    ):
        return False
    with suppress(HarkenError):
        return not any(
            isinstance(row, Utterance) for row in islice(discovery.read(path, warn=False).rows, 100)
        )
    return True


def _plain_text(path: Path) -> list[str]:
    lines = [line for _, line in read_lines(path)]
    if cue := next(filter(_CUE_TIMES.match, lines), None):
        raise HarkenError(
            f"{path} holds subtitles, whose times would count as words: {cue:.40}. Give the text alone."
        )
    firsts = {line.split()[0] for line in lines}
    if len(firsts) == len(lines) > 1 and all(re.search(r"\d", word) for word in firsts):
        log.warning(
            f"{path}: each line seems to start with an id, such as {min(firsts):.40}, and that counts as "
            "a word. Give the corpus's folder, or text without ids."
        )
    return lines


def _transcripts(arguments: argparse.Namespace) -> Iterator[str]:
    reading = discovery.read(arguments.text, read_options(arguments))
    problems, num_rows = [], 0
    for row in reading.rows:
        num_rows += 1
        if isinstance(row, Problem):
            problems.append(row)
        else:
            yield row.text
    if len(problems) == num_rows:
        raise HarkenError(
            f"{arguments.text} is read as a corpus, and no row is usable. Mend it, or give plain text with a "
            f"sentence on each line.\n{problems[0]}"
        )
    for problem in problems:
        log.warning(f"Left out: {problem}")
    require_safe_output(arguments.out, reading.depends_on)
