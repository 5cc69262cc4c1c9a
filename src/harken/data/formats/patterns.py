"""Paths with a `*`, which read every match as one corpus."""

import glob
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harken.data.formats.listing import Listing
from harken.data.formats.reading import Reading, Rows
from harken.data.utterance import Utterance
from harken.errors import HarkenError, suggest


def matches_of(pattern: Path) -> list[Path]:
    """Only `*` is special, since brackets and question marks turn up in the names of real folders."""
    return [Path(match) for match in sorted(glob.glob(glob.escape(str(pattern)).replace("[*]", "*")))]  # noqa: PTH207


def read_matches(pattern: Path, reading: Reading, read_one: Callable[[Path, Reading], Rows]) -> Rows:
    matches = [match for match in matches_of(pattern) if match.exists()]
    if not matches:
        raise _not_found(pattern)
    top = next(folder for folder in pattern.parents if "*" not in str(folder))
    reading.depends_on += {top, *(match.parent for match in matches)}

    # An id need only be unique within its folder, so one that recurs in another gains that folder's name.
    homes: dict[str, Path] = {}
    for match in matches:
        home = match if match.is_dir() else match.parent
        for row in read_one(match, reading):
            if home != top and isinstance(row, Utterance) and homes.setdefault(row.id, home) != home:
                row = replace(row, id=f"{home.relative_to(top).as_posix()}/{row.id}")
            yield row


def _not_found(path: Path) -> HarkenError:
    if "*" in str(path):
        return HarkenError(f"Nothing matches {path}. Mend the pattern.")
    beside = Listing.of(path.parent)
    remedy = suggest(path.name, beside.files + beside.folders)
    return HarkenError(
        f"{path} does not exist. {remedy if remedy.startswith('Did') else 'Give the path of a corpus.'}"
    )
