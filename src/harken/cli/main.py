"""The entry point. A command's module is imported only when it runs, so `harken --help` is quick."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from harken.console import ConsoleHandler, console
from harken.errors import HarkenError, Interrupted, suggest
from harken.files import naming

# Each name is a module in this package with `add_arguments(parser)` and `run(arguments) -> exit status`.
# Commands that share a module have `add_NAME_arguments` and `run_NAME` there.
COMMANDS = {
    "train": "Train a model from a recipe.",
    "recipes": "List the recipes, with the baselines' targets and results.",
    "reproduce": "Train a baseline and hold it against its target.",
    "transcribe": "Write the text of audio files, folders or a corpus.",
    "evaluate": "Decode a corpus and score the result.",
    "align": "Find word times for known transcripts, or cut recordings into segments.",
    "lm": "Build an n-gram language model from text.",
    "tune": "Find the best weight and word bonus for an n-gram model.",
    "export": "Write a model for another runtime.",
    "check": "Find every unusable row of a corpus.",
    "convert": "Write any corpus as a manifest.",
    "score": "Score any system's output.",
    "compare": "Test whether two systems differ.",
}
_SHARED_MODULES = {"score": "text", "compare": "text", "lm": "text"}
_SHARED_MODULES |= dict.fromkeys(("transcribe", "evaluate", "tune", "align", "export"), "inference")
_OUTPUT = Path("standard output")


def main(argv: Sequence[str] | None = None) -> int:
    _log_to_console()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a script, as cp1252 lacks Chinese.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with redirect_stdout(_NamedOutput(sys.stdout)):
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()
        return status
    except HarkenError as error:
        console.print(f"Error: {error}", style="red")
        return error.exit_status
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        _abandon_output()
        return 141
    except FileExistsError as error:
        console.print(
            f"Error: {error.filename} is a file, and not a folder. Choose another name.", style="red"
        )
        return 2
    except OSError as error:
        if error.strerror is None:
            raise
        if error.filename == str(_OUTPUT):
            _abandon_output()
        place = f"{error.filename}: " if error.filename else ""
        console.print(f"Error: {place}{error.strerror}. Mend that and run the command again.", style="red")
        return 2
    except MemoryError:
        console.print("Error: The memory ran out. Free some, or give less data at a time.", style="red")
        return 2
    except Interrupted as interruption:
        return interruption.exit_status
    except KeyboardInterrupt:
        return 130


class _NamedOutput:
    """Standard output, whose errors say so: it may lead to a full disk."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stream, name)
        return naming(_OUTPUT)(value) if name in ("write", "writelines", "flush") else value


def _abandon_output() -> None:
    """Or Python would try to write the rest as it exits, and print a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        rows = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: harken COMMAND ...\n\n{rows}\n\n`harken COMMAND --help` lists a command's options.")
        return 0 if argv else 2
    name, *rest = argv
    if name == "--version":
        print("harken", importlib.import_module("importlib.metadata").version("harken"))
        return 0
    if name not in COMMANDS:
        raise HarkenError(f"There is no command '{name}'. {suggest(name, COMMANDS)}")
    module = importlib.import_module(f"harken.cli.{_SHARED_MODULES.get(name, name)}")
    infix = f"_{name}" if name in _SHARED_MODULES else ""
    parser = argparse.ArgumentParser(
        f"harken {name}", description=COMMANDS[name], formatter_class=argparse.RawDescriptionHelpFormatter
    )
    getattr(module, f"add{infix}_arguments")(parser)
    return int(getattr(module, f"run{infix}")(parser.parse_intermixed_args(rest)))


def _log_to_console() -> None:
    logger = logging.getLogger("harken")
    logger.setLevel(logging.INFO)
    if not any(isinstance(handler, ConsoleHandler) for handler in logger.handlers):
        logger.addHandler(ConsoleHandler(logging.INFO))
