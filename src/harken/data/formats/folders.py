"""Finds the corpus in a folder, and refuses to guess where there are several."""

from collections.abc import Iterable
from pathlib import Path

from harken.data.formats.kaldi import read_kaldi
from harken.data.formats.listing import Listing, walk
from harken.data.formats.manifests import candidates_in, manifests_in, split_of
from harken.data.formats.patterns import read_matches
from harken.data.formats.reading import Reading, Rows
from harken.data.formats.recognise import read_file
from harken.data.formats.tree import has_transcripts, read_tree
from harken.errors import HarkenError

# Hugging Face's and LJSpeech's manifest, and the one of Common Voice's many that holds the checked clips.
_MAIN_MANIFESTS = ("metadata", "validated")


def read_path(path: Path, reading: Reading) -> Rows:
    if path.is_dir():
        return _read_folder(path, reading)
    if path.exists():
        return read_file(path, reading)
    return read_matches(path, reading, read_path)


def splits_in(folder: Path) -> dict[str, Path]:
    listing = _way_in(folder)[-1]
    return {} if _is_kaldi(listing) else _splits(listing, manifests_in(listing))


def holds_corpus(folder: Path) -> bool:
    listing = _way_in(folder)[-1]
    return (
        "wav.scp" in listing.files
        or bool(manifests_in(listing))
        or any(map(has_transcripts, walk(listing.path)))
        or bool(_splits(listing, []))
    )


def _way_in(folder: Path) -> list[Listing]:
    """Down through folders that only wrap another, as an unpacked archive often does."""
    way = [Listing.of(folder)]
    while len((last := way[-1]).folders) == 1:
        if last.audio_by_stem or "wav.scp" in last.files or manifests_in(last):
            break
        way.append(Listing.of(last.path / last.folders[0]))
    return way


def _is_kaldi(listing: Listing) -> bool:
    return "wav.scp" in listing.files and "text" in listing.files


def _splits(listing: Listing, manifests: list[Path]) -> dict[str, Path]:
    named = {path: split for path in manifests if (split := split_of(path.name))}
    listed = set(named.values())
    for name in listing.folders:
        if (split := split_of(name)) and split not in listed and holds_corpus(listing.path / name):
            named[listing.path / name] = split
    kinds = list(named.values())
    if len(set(kinds)) < 2:
        return {}
    ordered = sorted(named.items(), key=lambda item: ("train", "dev", "test").index(item[1]))
    return {split if kinds.count(split) == 1 else path.name: path for path, split in ordered}


def _read_folder(folder: Path, reading: Reading) -> Rows:
    way = _way_in(folder)
    listing = way[-1]
    reading.depends_on += [step.path for step in way]
    if _is_kaldi(listing):
        return read_kaldi(listing.path, reading)
    manifests = manifests_in(listing)
    if parts := _splits(listing, manifests):
        raise _choose(f"{folder} holds several splits, which must not be mixed", parts.values())
    if manifests:
        return read_path(_main_manifest(listing, manifests, reading), reading)
    if "wav.scp" in listing.files:
        return read_kaldi(listing.path, reading)

    listings = list(walk(listing.path))
    if not any(map(has_transcripts, listings)) and (
        reading.need_text or not any(below.audio_by_stem for below in listings)
    ):
        raise _no_corpus(folder, [*way[:-1], *listings])
    _refuse_mixed_splits(listing.path, listings)
    return read_tree(listing.path, listings, reading)


def _main_manifest(listing: Listing, manifests: list[Path], reading: Reading) -> Path:
    main = [path for path in manifests if path.name.partition(".")[0].lower() in _MAIN_MANIFESTS]
    if len(main) == 1 and not any(split_of(path.name) for path in manifests):
        manifests = main
    if len(manifests) > 1:
        raise _choose(f"{listing.path} holds several manifests", manifests)
    (manifest,) = manifests
    if not split_of(manifest.name) and len({split_of(name) for name in listing.folders} - {None}) > 1:
        raise HarkenError(
            f"{listing.path} has folders for several splits, and {manifest.name} may list them all. "
            f"Give each split a manifest, or to read every row, name {manifest} itself."
        )
    reading.note(f"The rows of {listing.path} come from {manifest.relative_to(listing.path)}.")
    return manifest


def _refuse_mixed_splits(top: Path, listings: list[Listing]) -> None:
    named: dict[Path, str] = {}
    for listing in listings:
        if listing.audio_by_stem:
            below = listing.path.relative_to(top)
            steps = (step for step in [*reversed(below.parents), below] if split_of(step.name))
            if step := next(steps, None):
                named[top / step] = split_of(step.name) or ""
    if len(set(named.values())) > 1:
        raise _choose(f"{top} holds several splits, which must not be mixed", named)


def _no_corpus(folder: Path, listings: list[Listing]) -> HarkenError:
    if deeper := [below.path for below in listings if "wav.scp" in below.files or manifests_in(below)]:
        return _choose(f"{folder} is not a corpus itself, but there are manifests below it", deeper)
    cause = ""
    if candidate := next((path for listing in listings for path in candidates_in(listing)), None):
        cause = f" {candidate} is not read as a manifest; name it to see why."
    if any(listing.audio_by_stem for listing in listings):
        return HarkenError(
            f"{folder} holds audio but no transcripts. Put a .txt of the same name beside each audio file, "
            f"or add a metadata.csv with the columns file_name and text.{cause}"
        )
    return HarkenError(f"{folder} holds no audio and no manifest; docs/formats.md lists the formats.{cause}")


def _choose(cause: str, paths: Iterable[Path]) -> HarkenError:
    choices = [f"  {path}" for path in paths]
    if len(choices) > 12:
        choices[10:] = [f"  and {len(choices) - 10:,} more"]
    return HarkenError("\n".join([f"{cause}. Name one of these:", *choices]))
