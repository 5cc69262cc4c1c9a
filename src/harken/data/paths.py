"""Makes the paths that a corpus names absolute: remapped if asked, and from one base for the whole file."""

import functools
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from harken.audio import remote
from harken.audio.reading import AudioError, open_clip
from harken.audio.source import Source
from harken.audio.urls import is_url, location_of, require_usable, url_of
from harken.data.listing import as_on_disk
from harken.data.reading import Reading, Rows
from harken.data.utterance import BadRow, Problem, Utterance, shown
from harken.errors import HarkenError
from harken.files import expand_home

_ROWS_SAMPLED = 200
_PATHS_SAMPLED, _URLS_SAMPLED = 24, 4
_SEARCHES = 25
_AUDIO_FOLDERS = ("clips", "audios", "audio", "wavs", "wav")
"""Where a corpus such as Common Voice keeps the files that its tables name."""
_PLACEHOLDER = re.compile(r"\A(\$?\{\w+\}|\$\w+)/+")
"""SpeechBrain starts paths with `{data_root}` or `$data_root`."""
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_WORD = re.compile(r"""[^\s'"|<>=]+""")


class SourceInSamples(Source):
    """Its `offset` and `duration` count samples, until `resolve_paths` has found the file and its rate."""


def resolve_paths(rows: Rows, file: Path, reading: Reading) -> Rows:
    """The same rows, with absolute paths in place of those written in `file`."""
    resolver = PathResolver(file, reading)
    while window := list(islice(rows, _ROWS_SAMPLED)):
        sources = (row.source for row in window if isinstance(row, Utterance))
        resolver.choose_base(path for source in sources for path in _paths_in(source))
        yield from (row if isinstance(row, Problem) else _resolved(row, resolver, reading) for row in window)


def _paths_in(source: Source) -> Iterator[str]:
    if source.storage == "command":
        yield from (word for word in _WORD.findall(source.member) if Path(word).suffix[1:].isalnum())
    elif source.storage in ("file", "features"):
        yield source.path


def _resolved(row: Utterance, resolver: "PathResolver", reading: Reading) -> Utterance | Problem:
    old = row.source
    path, member, offset, duration = old.path, old.member, old.offset, old.duration
    try:
        if old.storage == "command":
            path, member = resolver.base, _WORD.sub(lambda word: resolver.remapped(word[0]), member)
        elif old.storage in ("file", "features"):
            path = resolver.resolve(path)
        if isinstance(old, SourceInSamples):
            rate = resolver.sample_rate(path)
            offset, duration = offset and offset / rate, duration and duration / rate
    except (BadRow, AudioError) as fault:
        return reading.described(BadRow(fault.reason, str(fault)).at(row.file, row.line, row.id), row.labels)
    source = Source(path, old.storage, member, offset, duration, old.channel)
    return replace(row, source=source)


class PathResolver:
    """The relative paths of one file start beside it, unless more of them exist from elsewhere."""

    def __init__(self, file: Path, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        self.base = str(file.parent)
        self._is_remote = url_of(file) is not None
        self._searches_left = 1 if self._is_remote else _SEARCHES
        self._absolute_checked = False
        self.sample_rate = functools.cache(self._sample_rate)
        rules = (rule.partition("=") for rule in reading.options.remap)
        prefixes = {old.replace("\\", "/").rstrip("/"): _absolute(new) for old, _, new in rules}
        self._prefixes = sorted(prefixes.items(), key=lambda rule: -len(rule[0]))

    def choose_base(self, written: Iterable[str]) -> None:
        """From a sample of the paths, unless an earlier sample has chosen it."""
        if not self._searches_left:
            return
        self._searches_left -= 1
        written = list(dict.fromkeys(written))
        sampled = written[:: len(written) // (_URLS_SAMPLED if self._is_remote else _PATHS_SAMPLED) + 1]
        paths = [path for path in map(self._tidy, sampled) if not is_url(path)]
        first = self.remapped(written[0]) if written else ""
        relative = [path for path in paths if not _ABSOLUTE.match(path)]
        if relative and not self._search(relative) and (root := _PLACEHOLDER.match(first)):
            self._advise_remap(root[1], "its audio was not found")
        if not self._absolute_checked and (absolute := list(filter(_ABSOLUTE.match, paths))):
            self._absolute_checked = True
            if not _count_existing("", absolute):
                prefix = os.path.commonprefix(absolute).rpartition("/")[0]  # noqa: RUF071
                self._advise_remap(prefix or "OLD", f"{shown(absolute[0])} and its like do not exist")

    def _advise_remap(self, prefix: str, fault: str) -> None:
        option = shlex.quote(f"{prefix}=FOLDER")
        self._reading.note(
            f"{self._file}: {fault}. Say which folder stands for {prefix}, with --remap {option} "
            f"(in training, \"data.remap='{prefix}=FOLDER'\")."
        )

    def resolve(self, written: str) -> str:
        path = self._tidy(written)
        if "\0" in path:
            raise BadRow("bad_path", f"The path {shown(written)} holds a zero byte. Remove it.")
        if is_url(path):
            try:
                require_usable(path)
            except HarkenError as error:
                raise BadRow("remote_audio", str(error)) from None
            return path
        if not _ABSOLUTE.match(path):
            path = f"{self.base}/{path}"
            if self._is_remote:
                return location_of(os.path.normpath(path))
        # `..` is left to the system, since dropping it by hand goes wrong after a symbolic link.
        path = as_on_disk(path if ".." in path else os.path.normpath(path))
        if not path.isascii() and not os.path.exists(path):  # noqa: PTH110
            self._reading.depends_on.append(Path(path).parent)  # It may yet appear, in another spelling.
        return path

    def _sample_rate(self, path: str) -> int:
        self._reading.depends_on.append(Path(path))
        with open_clip(Source(path)) as clip:
            return clip.rate

    def remapped(self, path: str) -> str:
        for old, new in self._prefixes:
            if path.startswith(old) and path[len(old) : len(old) + 1] in ("", "/"):
                return f"{new}{path[len(old) :]}"
        return path

    def _tidy(self, written: str) -> str:
        path = written.replace("\\", "/")
        if path.startswith("file:///"):
            path = unquote(path.removeprefix("file://"))
        path = _PLACEHOLDER.sub("", self.remapped(path))
        return str(Path.home()) + path[1:] if path.startswith("~/") else path

    def _search(self, paths: list[str]) -> bool:
        near = [self._file.parent, *(self._file.with_name(name) for name in _AUDIO_FOLDERS)]
        folders = dict.fromkeys([*near, *self._file.parents, *self._file.resolve().parents, Path.cwd()])
        found = {}
        for folder in filter(url_of, folders) if self._is_remote else folders:
            found[folder] = _count_existing(str(folder), paths)
            if found[folder] == len(paths):
                break
        base = max(found, key=found.__getitem__)  # The first of equals, and so the nearest.
        if not found[base]:
            self._reading.depends_on += [folder / paths[0] for folder in found]  # The audio may yet appear.
            return False
        self.base, self._searches_left = str(base), 0
        if base not in near:
            self._reading.note(f"The relative paths in {self._file} start at {base}.")
        return True


def _absolute(location: str) -> str:
    return location.rstrip("/") if is_url(location) else str(expand_home(location).absolute())


def is_file(location: str) -> bool:
    return remote.exists(location) if is_url(location) else Path(location).is_file()


def _count_existing(folder: str, paths: list[str]) -> int:
    if url_of(folder):
        return sum(is_file(location_of(os.path.normpath(f"{folder}/{path}"))) for path in paths)
    # Unlike pathlib's, this test answers False for a name that is too long or in a closed folder.
    return sum(os.path.exists(as_on_disk(os.path.join(folder, path))) for path in paths)  # noqa: PTH110, PTH118
