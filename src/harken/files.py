"""Where caches live, and writes that either finish or leave the old content in place."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Unlike pathlib, this leaves a name such as `~old.csv` alone where there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """`$HARKEN_CACHE`, or else `harken` in the user's cache folder. Corpora are never written to."""
    if chosen := os.environ.get("HARKEN_CACHE"):
        return expand_home(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "harken"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    old = draft.with_suffix(".old")
    _remove(draft)  # A killed process may have had this number.
    try:
        yield draft
        _flush_to_disk(draft)
        if draft.is_dir() and path.is_dir():  # A rename cannot replace a folder that has content.
            path.rename(old)
        draft.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        _remove(draft)
        _remove(old)


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed process left. No other may be writing to `folder`."""
    for old in folder.glob(".*.old"):  # It was killed between two renames.
        if not (path := folder / old.name[1:].rsplit(".", 2)[0]).exists():
            old.rename(path)
    for path in [*folder.glob(".*.draft"), *folder.glob(".*.old")]:
        _remove(path)


def _flush_to_disk(path: Path) -> None:
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
