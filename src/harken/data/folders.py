"""Finds loose audio, which has no manifest."""

from pathlib import Path

from harken.data.formats.listing import is_audio, walk


def audio_files(folder: Path) -> list[Path]:
    """Those in `folder` and below it, in a fixed order."""
    return [listing.path / name for listing in walk(folder) for name in listing.files if is_audio(name)]
