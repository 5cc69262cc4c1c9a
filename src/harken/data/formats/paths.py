"""Makes the paths that a corpus names absolute: remapped if asked, and from one base for the whole file."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from harken.audio.source import Source
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.values import BadRow, shown
from harken.data.utterance import Problem, Utterance
from harken.files import expand_home

_ROWS_SAMPLED = 200
_PATHS_SAMPLED = 24
_SEARCHES = 25
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
_WORD = re.compile(r"""[^\s'"|<>=]+""")


def absolute(path: Path | str) -> Path:
    return expand_home(path).absolute()


def anchor(rows: Rows, file: Path, reading: Reading, home: Path | None = None) -> Rows:
    """The same rows, with absolute paths in place of those written in `file`."""
    base = Base(file, reading, home)
    while window := list(islice(rows, _ROWS_SAMPLED)):
        base.settle(path for row in window if isinstance(row, Utterance) for path in _paths_in(row.source))
        yield from (row if isinstance(row, Problem) else _anchored(row, base) for row in window)


def _paths_in(source: Source) -> Iterator[str]:
    if source.storage == "command":
        yield from (word for word in _WORD.findall(source.member) if Path(word).suffix[1:].isalnum())
    elif source.storage in ("file", "features"):
        yield source.path


def _anchored(row: Utterance, base: "Base") -> Utterance | Problem:
    old = row.source
    if old.storage == "command":
        path, member = base.folder, _WORD.sub(lambda word: base.remapped(word[0]), old.member)
    elif old.storage in ("file", "features"):
        try:
            path, member = base.resolve(old.path), old.member
        except BadRow as fault:
            return fault.at(row.file, row.line, row.id)
    else:
        return row
    source = Source(path, old.storage, member, old.offset, old.duration, old.channel)
    return Utterance(row.id, row.text, source, row.file, row.line, row.speaker, row.language)


class Base:
    """Where the relative paths of one file start: at `home`, unless more of them exist from elsewhere."""

    def __init__(self, file: Path, reading: Reading, home: Path | None = None) -> None:
        self._file = file
        self._reading = reading
        self._home = self.folder = str(home or file.parent)
        self._searches_left = _SEARCHES
        self._absolute_checked = False
        rules = (rule.partition("=") for rule in reading.options.remap)
        prefixes = {_slashed(old).rstrip("/"): str(absolute(new)) for old, _, new in rules}
        self._prefixes = sorted(prefixes.items(), key=lambda rule: -len(rule[0]))

    def settle(self, written: Iterable[str]) -> None:
        """Choose the base from a sample of the paths, unless an earlier sample has chosen it."""
        if not self._searches_left:
            return
        self._searches_left -= 1
        paths = list(dict.fromkeys(self._tidy(path) for path in written))
        paths = paths[:: len(paths) // _PATHS_SAMPLED + 1]
        self._check_absolute([path for path in paths if _ABSOLUTE.match(path)])
        if relative := [path for path in paths if not _ABSOLUTE.match(path)]:
            self._search(relative)

    def resolve(self, written: str) -> str:
        path = self._tidy(written)
        if "\0" in path:
            raise BadRow("bad_path", f"The path {shown(written)} holds a zero byte. Remove it.")
        if "://" in path and _URL.match(path):
            raise BadRow(
                "remote_audio",
                f"{shown(written)} is an address, and audio is read from disk only. Download it, then "
                "point to the copy with --remap or data.remap=.",
            )
        if not _ABSOLUTE.match(path):
            path = f"{self.folder}/{path}"
        # `..` is left to the system, since dropping it by hand goes wrong after a symbolic link.
        return path if ".." in path else os.path.normpath(path)

    def remapped(self, path: str) -> str:
        for old, new in self._prefixes:
            if path.startswith(old) and path[len(old) : len(old) + 1] in ("", "/"):
                return new + path[len(old) :]
        return path

    def _tidy(self, written: str) -> str:
        path = _slashed(written)
        if path.startswith("file:///"):
            path = unquote(path.removeprefix("file://"))
        path = self.remapped(path)
        return str(Path.home()) + path[1:] if path.startswith("~/") else path

    def _search(self, paths: list[str]) -> None:
        found = {self._home: _count_existing(self._home, paths)}
        if found[self._home] < len(paths):
            others = [*self._file.parents, *self._file.resolve().parents, Path.cwd()]
            found |= {str(folder): _count_existing(str(folder), paths) for folder in others}
        self.folder = max(found, key=found.__getitem__)  # The first of equals, and so the nearest.
        if not found[self.folder]:
            self._reading.depends_on += [
                Path(folder, paths[0]) for folder in found
            ]  # The audio may yet appear.
            return
        self._searches_left = 0
        if self.folder != self._home:
            self._reading.note(f"The relative paths in {self._file} start at {self.folder}.")

    def _check_absolute(self, paths: list[str]) -> None:
        if paths and not self._absolute_checked:
            self._absolute_checked = True
            if not _count_existing("", paths):
                self._reading.note(
                    f"The paths in {self._file}, such as {shown(paths[0])}, are not on this machine. If the "
                    "audio has moved, replace their prefix with --remap OLD=NEW (in training, data.remap)."
                )


def _count_existing(folder: str, paths: list[str]) -> int:
    # Unlike pathlib's, this test answers False for a name that is too long or in a closed folder.
    return sum(os.path.exists(os.path.join(folder, path)) for path in paths)  # noqa: PTH110, PTH118


def _slashed(path: str) -> str:
    return path.replace("\\", "/")
