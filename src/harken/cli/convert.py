"""`harken convert`: any corpus as a manifest."""

import argparse
import logging
import os
import shlex
from collections import Counter
from pathlib import Path

from harken.audio.source import AudioError
from harken.audio.urls import is_url
from harken.cli.options import add_read_options, read_options
from harken.console import progress_bar
from harken.data import discovery
from harken.data.manifest import ManifestLines, rewrite_as_csv
from harken.data.utterance import Problem
from harken.errors import HarkenError
from harken.files import expand_home, replacing, require_safe_output

log = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="a corpus in any supported format")
    parser.add_argument("out", type=Path, metavar="OUT", help="the manifest to write, a .jsonl or a .csv")
    parser.add_argument(
        "--durations", action="store_true", help="read the durations that the corpus lacks from the audio"
    )
    add_read_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """The status is 1 if some rows were left out."""
    out = expand_home(arguments.out)
    if out.suffix.lower() not in (".jsonl", ".json", ".csv") or out.is_dir():
        raise HarkenError(f"The output, {out}, must be a file whose name ends in .jsonl or .csv.")
    rejected = out.with_name(f"{out.name}.rejected")
    with progress_bar("Reading the corpus", None):
        reading = discovery.read(arguments.data, read_options(arguments))
    require_safe_output(out, reading.depends_on)
    lines = ManifestLines(out, measure=arguments.durations)
    written, without_file, problems = 0, 0, []

    with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        with progress_bar("Converting", None) as advance:
            for row in reading.rows:
                advance(1)
                if isinstance(row, Problem):
                    problems.append(row)
                    continue
                try:
                    file.write(lines.line(row))
                except AudioError as error:
                    problems.append(row.problem(error.reason, str(error)))
                    continue
                written += 1
                without_file += not (is_url(it := row.source.path) or os.path.exists(it))  # noqa: PTH110
        file.close()
        if out.suffix.lower() == ".csv":
            rewrite_as_csv(draft)
        for path in (out, rejected):  # Only now is every input known.
            require_safe_output(path, reading.depends_on)
        counts = Counter(problem.reason for problem in problems).most_common()
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts)
        examples = "\n".join(map(str, problems[:_PROBLEMS_SHOWN]))
        if not written:
            raise HarkenError(f"No row of {arguments.data} is usable ({reasons}):\n{examples}")
        if problems:  # Before the manifest, which must never stand without the list of what it lacks.
            with replacing(rejected) as listing:
                listing.write_text("".join(f"{row}\n" for row in problems), "utf-8", "backslashreplace")

    log.info(f"Utterances written to {out}: {written:,}.")
    if lines.extracted:
        log.info(f"Audio files written to {lines.audio_folder}: {len(lines.extracted):,}.")
    if without_file:
        command = f"harken check {shlex.quote(str(out))}"
        log.warning(f"Rows whose audio does not exist: {without_file:,}. `{command}` lists them.")
    if not problems:
        rejected.unlink(missing_ok=True)  # From an earlier attempt, whose faults are now mended.
        return 0
    log.info(examples)
    log.warning(f"Rows left out: {len(problems):,} ({reasons}). {rejected} lists them all.")
    return 1
