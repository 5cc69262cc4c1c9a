"""Requests to remote stores, through fsspec. What is transient is tried again.

A file that is absent or forbidden is an `AudioError`, the fault of its rows. A store that stays out of reach
is a `StoreError`, which stops the work: skipping its rows would change a run that has no fault in its data.
"""

import errno
import functools
import hashlib
import io
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from harken.audio.source import AudioError
from harken.audio.urls import redacted, require_usable
from harken.errors import HarkenError, StoreError

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

PATIENCE_SECONDS = 600.0
DOUBT_SECONDS = 10.0
"""For a store that has never answered, and may be mistyped; and for a file that it showed, and now denies."""
_THREADS = 16
_WORTH_A_LISTING = 100
_VERSION_KEYS = (
    "ETag",
    "etag",
    "blob_id",
    "LastModified",
    "Last-Modified",
    "mtime",
    "last_modified",
    "created",
)
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS
_HOPELESS = "NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "OfflineModeIsEnabled"

_answered: set[str] = set()


class Status(NamedTuple):
    size: int | None
    version: int
    """Changes when the content does."""

    @classmethod
    def of(cls, info: dict[str, Any]) -> "Status":
        mark = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
        digest = hashlib.sha256(f"{info.get('size')} {mark}".encode()).digest()
        return cls(info.get("size"), int.from_bytes(digest[:7]))


def is_web(url: str) -> bool:
    """A web server cannot list its folders."""
    return url.startswith("http")


def forget() -> None:
    """The next requests see the stores as they are now."""
    _file_system.cache_clear()
    status.cache_clear()


@functools.lru_cache(maxsize=2**17)
def status(url: str) -> Status:
    if (info := _request(url, lambda store: store.info(url)))["type"] == "directory":
        raise AudioError("unreadable_audio", "is a folder. Name a file.")
    return Status.of(info)


def exists(url: str) -> bool:
    return _version(url) != 0


def versions(urls: Sequence[str]) -> list[int]:
    """0 for a file that cannot be had. One listing answers for a thousand files of a folder."""
    by_folder = defaultdict(list)
    for url in urls:
        by_folder[url.rpartition("/")[0]].append(url)
    found: dict[str, int] = {}
    for folder, inside in by_folder.items():
        if len(inside) >= _WORTH_A_LISTING and not is_web(folder):
            try:
                found |= {url: entry.version for url, entry in files_in(folder, deep=False).items()}
            except AudioError:  # One may be allowed to read, and not to list.
                continue
    others = [url for url in urls if url not in found]
    found |= zip(others, in_parallel(_version, others), strict=True)
    return [found[url] for url in urls]


def _version(url: str) -> int:
    try:
        return status(url).version
    except AudioError:
        return 0


def files_in(folder: str, *, deep: bool = True) -> dict[str, Status]:
    """By URL."""
    folder = folder.rstrip("/")

    def find(store: Any) -> dict[str, Status]:
        top = store.info(folder)["name"].rstrip("/")  # Unlike `find`, it says why it fails.
        # fsspec's own `find` passes over a folder that it fails to list. Object stores have theirs.
        strict = {"on_error": "raise"} if folder.startswith(("sftp:", "ftp:", "hdfs:")) else {}
        found = store.find(folder, detail=True, **strict).values() if deep else store.ls(folder, detail=True)
        files = (info for info in found if info["type"] != "directory")
        return {folder + info["name"].removeprefix(top): Status.of(info) for info in files}

    return {url: entry for url, entry in _request(folder, find).items() if not url.endswith("/")}


def download(url: str, path: Path) -> None:
    size = status(url).size

    def get(store: Any) -> None:
        store.get_file(url, str(path))
        if size not in (None, path.stat().st_size):
            raise _Changed

    _request(url, get, is_known=True)


def read_range(url: str, start: int, count: int) -> bytes:
    """Fewer bytes only at the file's end."""
    size = status(url).size
    stop = start + count if size is None else min(start + count, size)

    def get(store: Any) -> bytes:
        content = bytes(store.cat_file(url, start=start, end=stop))
        if len(content) > stop - start:  # A plain web server may send all of it.
            content = content[start:stop]
        if size is not None and len(content) < stop - start:
            raise _Changed
        return content

    return _request(url, get, is_known=True) if start < stop else b""


class RangeReader(io.RawIOBase):
    """A remote file, of which only what is read is fetched."""

    def __init__(self, url: str) -> None:
        self._url, self._size, self._position = url, status(url).size or 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = read_range(self._url, self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        batches = (items[start : start + 4096] for start in range(0, len(items), 4096))
        return [result for batch in batches for result in pool.map(function, batch)]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def naming(url: str) -> Iterator[None]:
    """Where the file is no row's audio, its fault is the whole command's."""
    try:
        yield
    except AudioError as error:
        raise HarkenError(f"{url} {error}") from None


class _Changed(Exception):
    """What came is not of the size that the store gave."""


@functools.cache
def _file_system(host: str, process: int) -> Any:
    """A forked worker cannot use its parent's. The store's library finds the endpoint and credentials."""
    import fsspec

    protocol = host.partition("://")[0]
    if is_web(protocol):
        return _web_file_system(process)
    options: dict[str, Any] = {} if protocol == "hf" else {"use_listings_cache": False}
    try:
        return fsspec.url_to_fs(f"{host}/", skip_instance_cache=True, **options)[0]
    except ImportError as error:
        remedy = "In Harken's checkout, run: pip install '.[s3]'" if protocol.startswith("s3") else error
        raise StoreError(f"{protocol}:// needs a package that is not installed. {remedy}") from None


@functools.cache
def _web_file_system(process: int) -> Any:
    """It remembers nothing, and so is kept: collecting a discarded one can hold up all requests a second."""
    import fsspec
    from aiohttp import ClientTimeout

    # By default a request must end within five minutes, and a shard may take longer.
    client = {"timeout": ClientTimeout(total=None, sock_connect=30, sock_read=120), "trust_env": True}
    return fsspec.filesystem("http", skip_instance_cache=True, use_listings_cache=False, client_kwargs=client)


def _request(url: str, ask: Callable[[Any], Result], *, is_known: bool = False) -> Result:
    require_usable(url)
    host, began, pause = "/".join(url.split("/")[:3]), time.monotonic(), 0.25
    while True:
        try:
            result = ask(_file_system(host, os.getpid()))
        except HarkenError:
            raise
        except Exception as error:  # Each store's library has kinds of its own.
            fault, cause = _fault_of_the_file(error), _described(error)
            patience = PATIENCE_SECONDS if host in _answered and not fault else DOUBT_SECONDS
            is_final = (
                (fault and not is_known) or _is_hopeless(error) or not threading.main_thread().is_alive()
            )
            if is_final or time.monotonic() - began > patience:
                if fault and not (is_known and fault.reason == "inaccessible_audio"):
                    if is_known:
                        status.cache_clear()
                    raise fault from None
                raise StoreError(
                    f"{url} cannot be fetched ({cause}). Check the address, the network and your "
                    "credentials, and run the command again."
                ) from None
            if pause == 1:
                log.warning(f"{host} does not answer ({cause}). Trying again for up to {patience:.0f} s.")
            time.sleep(pause)
            pause = min(2 * pause, 8)
        else:
            _answered.add(host)
            return result


def _http_status(error: BaseException) -> int | None:
    """aiohttp's or httpx's, which fsspec may have wrapped."""
    for each in (error, error.__cause__):
        found = getattr(each, "status", None) or getattr(getattr(each, "response", None), "status_code", None)
        if isinstance(found, int):
            return found
    return None


def _fault_of_the_file(error: BaseException) -> AudioError | None:
    if isinstance(error, _Changed):
        return AudioError("audio_changed", "has changed since it was checked. Restore it.")
    code, cause = _http_status(error), error.__cause__
    if isinstance(error, PermissionError) or code in (401, 403):
        return AudioError(
            "inaccessible_audio", "is forbidden, or absent. Check the address and your credentials."
        )
    # For the web, fsspec calls every failure a missing file, and only the cause tells.
    is_unanswered = isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")
    if code in (404, 410) or (isinstance(error, FileNotFoundError) and not (code or is_unanswered)):
        return AudioError("missing_audio", "does not exist. Restore the file or correct the address.")
    return None


def _is_hopeless(error: BaseException) -> bool:
    is_refused = _http_status(error) in (400, 405, 416)
    is_mistake = isinstance(error, ValueError | TypeError | NotImplementedError)
    return (
        is_refused
        or is_mistake
        or getattr(error, "errno", 0) in _NO_ROOM
        or type(error).__name__ in _HOPELESS
    )


def _described(error: BaseException) -> str:
    error = error.__cause__ or error
    return redacted(" ".join(str(error).split()))[:300] or type(error).__name__
