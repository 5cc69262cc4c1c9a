"""A local likeness of a remote corpus, on which the ordinary readers work.

Manifests and transcripts are copied. A recording or a shard is an empty file, and whoever opens it goes to
the store. A file's time stands for its version, so that the audit's cache sees a change as it does on disk.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from harken.audio import remote
from harken.audio.source import AudioError
from harken.audio.urls import location_of, mirrors_folder, require_usable, unmirrored, url_of
from harken.console import progress_bar
from harken.data.listing import is_audio, is_hidden, suffix_of
from harken.data.reading import Rows
from harken.data.utterance import Problem
from harken.errors import HarkenError
from harken.files import expand_home, replacing

_SHARDS = (".tar", ".parquet", ".arrow", ".npy")
_TEXTS = {".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".xlsx", ".list", ".txt", ".lab", ".scp", ""}
_TEXTS |= {".srt", ".vtt", ".textgrid", ".eaf", ".stm"}
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w-]*/[\w-]+(\.\d[\w.-]*)?", re.ASCII)
_OF_A_SET = re.compile(r"tarred|recordings|supervisions", re.IGNORECASE)
"""NeMo's and Lhotse's manifests need files that lie beside them."""


def locate(path: Path) -> Path:
    """The absolute path of a local corpus, or that of a remote one's likeness, brought up to date."""
    if not path.is_absolute() and (url := url_of(path)):
        return _mirror(url)
    if path.is_absolute() or path.exists():
        return path.absolute()
    if _HUB_NAME.fullmatch(path.as_posix()) and not path.parent.exists():
        try:
            return _mirror(f"hf://datasets/{path.as_posix()}")
        except HarkenError as error:
            raise HarkenError(
                f"{path.absolute()} does not exist. Give the path of a corpus. If it is a data set on the "
                f"Hugging Face hub: {error}"
            ) from None
    return expand_home(path).absolute()


@contextmanager
def naming_urls() -> Iterator[None]:
    try:
        yield
    except HarkenError as error:
        if (message := unmirrored(str(error))) == str(error):
            raise
        raise HarkenError(message) from None


def with_urls(rows: Rows) -> Rows:
    with naming_urls():
        for row in rows:
            if isinstance(row, Problem):
                yield replace(row, file=unmirrored(row.file), message=unmirrored(row.message))
            else:
                source = replace(row.source, path=location_of(row.source.path))
                yield replace(row, file=unmirrored(row.file), source=source)


def _mirror(url: str) -> Path:
    require_usable(url)
    remote.forget()
    root = mirrors_folder() / hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16]
    with progress_bar(f"Listing {url}", None) as advance, remote.naming(url):
        files, named = _files_of(url)
        paths = {each: _place(root, each) for each in files if _is_plain(each)}
        root.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(root.with_suffix(".lock")):
            _remove_others(root, set(paths.values()))

            def update(each: str) -> None:
                is_text = suffix_of(each.partition("?")[0]) in _TEXTS or (
                    each in named and not _is_large(each)
                )
                _update(each, paths[each], files[each].version % 10**9, is_text)
                advance(1)

            remote.in_parallel(update, list(paths))
    return _place(root, url)


def _files_of(url: str) -> tuple[dict[str, remote.Status], set[str]]:
    """The files that a URL stands for, and those of them that it names itself."""
    if remote.is_web(url):
        if "*" in url:
            raise HarkenError(f"{url} is a pattern, and a web server lists no files. Give a list of shards.")
        return {url: remote.status(url)}, {url}
    if "*" in url:
        top = url.partition("*")[0].rpartition("/")[0]
        pattern = re.compile(re.escape(url).replace(r"\*", "[^/]*") + "(/.*)?")
        matches = ((pattern.fullmatch(each), entry) for each, entry in remote.files_in(top).items())
        found = {match: entry for match, entry in matches if match}
        return {match[0]: entry for match, entry in found.items()}, {it[0] for it in found if not it[1]}
    try:
        files = {url: remote.status(url)}
    except AudioError as error:
        if error.reason != "unreadable_audio":
            raise
        return remote.files_in(url), set()
    folder, _, name = url.rpartition("/")
    if _OF_A_SET.search(name):
        beside = remote.files_in(folder, deep=False).items()
        twin = _OF_A_SET.sub("", name)
        files |= {
            it: entry for it, entry in beside if _is_large(it) or _OF_A_SET.sub("", Path(it).name) == twin
        }
    return files, {url}


def _is_large(url: str) -> bool:
    name = url.partition("?")[0]
    return is_audio(name) or suffix_of(name) in _SHARDS


def _is_plain(url: str) -> bool:
    """A key may hold anything, `..` included."""
    return ".." not in url.split("/") and not is_hidden(url.rpartition("/")[2])


def _place(root: Path, url: str) -> Path:
    protocol, _, rest = url.partition("://")
    return root / protocol / rest.lstrip("/")


def _update(url: str, path: Path, version: int, is_text: bool) -> None:
    if path.is_file() and int(path.stat().st_mtime) == version:
        return
    if is_text:
        with remote.naming(url), replacing(path) as draft:
            remote.download(url, draft)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    os.utime(path, (version, version))


def _remove_others(root: Path, wanted: set[Path]) -> None:
    folders = {folder for parent in {path.parent for path in wanted} for folder in (parent, *parent.parents)}
    for folder, below, names in os.walk(root):
        for path in (Path(folder, name) for name in names if Path(folder, name) not in wanted):
            path.unlink()
        for path in (Path(folder, name) for name in below if Path(folder, name) not in folders):
            shutil.rmtree(path)
