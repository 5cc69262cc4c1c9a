"""Local copies of remote files, within a limit. All the processes of a machine share them.

The copy that has gone unused longest makes room. Whoever has it open reads on, so nothing needs a lease.
"""

import hashlib
import io
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from harken.audio import remote
from harken.audio.urls import url_of
from harken.errors import HarkenError, StoreError
from harken.files import cache_folder

DEFAULT_MB = 20480.0
_VARIABLE = "HARKEN_REMOTE_CACHE_MB"
_ABANDONED_SECONDS = 900
_READ_AHEAD_BYTES = 2**16  # A row group's small columns come in one request.

Reserve = Callable[[int], Path]
"""Makes room for so many bytes, and gives the path to write them to."""

_chosen_mb: float | None = None
_unswept_bytes = 0


def set_limit(megabytes: float | None) -> None:
    """For this process. None leaves it to the environment."""
    global _chosen_mb
    _chosen_mb = megabytes


def limit_bytes() -> float:
    try:
        return 2**20 * (_chosen_mb or float(os.environ.get(_VARIABLE) or DEFAULT_MB))
    except ValueError:
        raise HarkenError(f"{_VARIABLE} is {os.environ[_VARIABLE]!r}. Give megabytes, as in 5000.") from None


def open_file(path: Path | str, *, in_parts: bool = False) -> BinaryIO:
    """A local file, or a remote one: by way of a copy, or `in_parts` if little of it will be read."""
    if not (url := url_of(path)):
        return open(path, "rb")  # noqa: PTH123
    with remote.naming(url):
        return io.BufferedReader(remote.RangeReader(url), _READ_AHEAD_BYTES) if in_parts else open_copy(url)


def open_copy(url: str) -> BinaryIO:
    return open_part(url, "", lambda reserve: remote.download(url, reserve(remote.status(url).size or 0)))


def mark_used(url: str, part: str = "") -> None:
    with suppress(OSError):
        os.utime(_place(url, part), ns=(time.time_ns(), time.time_ns()))


def open_if_there(url: str, part: str = "") -> BinaryIO | None:
    mark_used(url, part)
    with suppress(OSError):
        return _place(url, part).open("rb")
    return None


def open_part(url: str, part: str, write: Callable[[Reserve], None]) -> BinaryIO:
    """What `write` makes of the file. Of several threads and processes that want it, one does the work."""
    path, drafts = _place(url, part), list[Path]()

    def reserve(size: int) -> Path:
        drafts.append(draft := path.with_name(f"{path.name}.{size}.draft"))
        with _lock("sweep"):
            draft.touch()
            _make_room(path.parent, size)
        return draft

    try:
        while not (copy := open_if_there(url, part)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _lock(path.name[:3]):
                if not path.exists():
                    try:
                        write(reserve)
                        drafts[-1].replace(path)
                    finally:
                        for draft in drafts:
                            draft.unlink(missing_ok=True)
                elif not os.access(path, os.R_OK):
                    path.unlink(missing_ok=True)  # Another user's.
    except OSError as error:
        raise StoreError(
            f"{url} cannot be copied to {path.parent} ({error.strerror or error}). Set HARKEN_CACHE to a "
            f"writable folder with room, or lower {_VARIABLE} (in training, data.remote_cache_mb)."
        ) from None
    return copy


def discard(url: str, part: str) -> None:
    _place(url, part).unlink(missing_ok=True)


def _place(url: str, part: str) -> Path:
    name = hashlib.sha256(ascii((url, remote.status(url).version, part)).encode()).hexdigest()[:32]
    return cache_folder() / "remote" / "copies" / name


def _lock(name: str) -> FileLock:
    return FileLock(cache_folder() / "remote" / "locks" / name)


def _make_room(folder: Path, added: int) -> None:
    """A draft counts at its final size. Looking at every copy is slow, so small files do it now and then."""
    global _unswept_bytes
    is_due = not _unswept_bytes or _unswept_bytes + added > limit_bytes() / 200
    _unswept_bytes = 1 if is_due else _unswept_bytes + added
    copies, total = [], 0
    for entry in os.scandir(folder) if is_due else ():
        with suppress(FileNotFoundError):
            status, is_draft = entry.stat(), entry.name.endswith(".draft")
            total += (size := int(entry.name.split(".")[1]) if is_draft else status.st_size)
            if not is_draft or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                copies.append((status.st_mtime_ns, size, entry.path))
    for _, size, path in sorted(copies):
        if total <= limit_bytes():
            return
        Path(path).unlink(missing_ok=True)
        total -= size
