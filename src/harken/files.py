"""Where caches live, and writes that either finish or leave the old content in place."""

import codecs
import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from harken.errors import HarkenError

AUDIO_SUFFIXES = frozenset(
    {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph", ".m4a", ".m4b", ".aac", ".ac3", ".mka"}
    | {".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".wma", ".amr", ".ape", ".wv"}
    | {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".ogv", ".avi", ".wmv", ".flv"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
)
"""For finding recordings in a folder, videos too. A file is decoded by its content, whatever its name."""

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Unlike pathlib, this leaves a name such as `~old.csv` alone where there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """`$HARKEN_CACHE`, or else `harken` in the user's cache folder. Corpora are never written to."""
    if chosen := os.environ.get("HARKEN_CACHE"):
        return expand_home(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "harken"


def require_local(out: Path) -> None:
    """`Path` would take `s3://bucket` for a folder named `s3:`."""
    if re.fullmatch(r"[a-z][a-z0-9+]+:", next(iter(out.parts), "")):
        raise HarkenError(
            f"Harken does not write to {out.parts[0]}// URLs. Give a local path, and upload that."
        )


def require_safe_output(out: Path, inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    """Refuse to write a text file over one of the files `inputs`, a recording, or any other binary file."""
    require_local(out)
    if not out.is_file() or _is_stream(out):
        return
    for path in filter(None, set(inputs)):
        if os.path.isfile(path) and out.samefile(path):  # noqa: PTH113 (never raises)
            alias = "" if Path(path) == out else f" ({path})"
            raise HarkenError(f"The output, {out}, is one of the inputs{alias}. Choose another name.")
    with out.open("rb") as stream:
        head = stream.read(2**16)
    is_binary = b"\0" in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if is_binary or out.resolve().suffix.lower() in AUDIO_SUFFIXES:
        raise HarkenError(
            f"The output, {out}, would replace a file that holds audio or other data, and not text. "
            "Choose another name, or delete that file first."
        )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds.

    A link is written through, and a pipe or device directly. An `OSError` names `path`, and not the draft.
    """
    target = path.resolve() if path.is_symlink() else path
    draft = path if _is_stream(path) else target.with_name(f".{target.name}.{os.getpid()}.draft")
    with naming(path, draft), nullcontext() if draft == path else _renaming(draft, target):
        yield draft


@contextmanager
def naming(path: Path, draft: Path | None = None) -> Iterator[None]:
    """For a block that writes `path`, or its `draft`. The error for a full disk names no file by itself."""
    try:
        yield
    except OSError as error:
        place = str(error.filename or path)
        if (draft and place.startswith(str(draft))) or (not error.filename and error.errno in _NO_ROOM):
            place = place.replace(str(draft or path), str(path), 1)
            raise OSError(error.errno, os.strerror(error.errno or errno.EIO), place) from error
        raise


@contextmanager
def _renaming(draft: Path, path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    old = draft.with_suffix(".old")
    _remove(draft)  # A killed process may have had this number.
    try:
        yield
        _flush_to_disk(draft)
        if draft.is_file() and path.is_file():
            with suppress(OSError):  # Some file systems have no modes.
                shutil.copymode(path, draft)
        if draft.is_dir() and path.is_dir():  # A rename cannot replace a folder that has content.
            path.rename(old)
        draft.replace(path)
    except Exception as error:
        if not isinstance(error, HarkenError) and not getattr(error, "errno", None):
            _raise_if_full(draft, error)
        raise
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        _remove(draft)
        _remove(old)


def _raise_if_full(draft: Path, error: Exception) -> None:
    """NumPy, torch, safetensors and libsndfile each tell of a full disk in their own way, or not at all."""
    for number in _NO_ROOM:
        if os.strerror(number) in str(error):
            raise OSError(number, os.strerror(number)) from error
    for file in _files_in(draft):
        with file.open("ab") as stream:
            stream.write(bytes(2**16))


def _is_stream(path: Path) -> bool:
    """`/dev/stdout` is one even where the shell has pointed it at a file."""
    return str(path.parent) in ("/dev", "/dev/fd") if path.is_file() else path.exists() and not path.is_dir()


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed process left. No other may be writing to `folder`."""
    for old in folder.glob(".*.old"):  # It was killed between two renames.
        if not (path := folder / old.name[1:].rsplit(".", 2)[0]).exists():
            old.rename(path)
    for path in [*folder.glob(".*.draft"), *folder.glob(".*.old")]:
        _remove(path)


def _flush_to_disk(path: Path) -> None:
    for file in _files_in(path):
        with file.open("r+b") as stream:  # Windows flushes only a handle that can write.
            os.fsync(stream.fileno())


def _files_in(draft: Path) -> list[Path]:
    """Those that can be written. A link leads out of the draft."""
    paths = draft.rglob("*") if draft.is_dir() else [draft]
    return [path for path in paths if path.is_file() and not path.is_symlink() and os.access(path, os.W_OK)]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
