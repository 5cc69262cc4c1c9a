"""The names that toolkits and people give to a manifest's keys and a table's columns."""

import functools
import unicodedata
from collections.abc import Iterable


def _with_units(names: str) -> str:
    units = ("", "_s", "_sec", "_secs", "_seconds", "_ms")
    return " ".join(name + unit for name in names.split() for unit in units)


# Where a row has several names for one role, the earliest here wins.
NAMES = {
    "audio": (
        "audio_filepath audio_path audio_file audio_filename audio wav wav_path wav_file wav_filename "
        "file_name file_path path file"
    ),
    "features": "features_filepath",
    "text": "text txt transcript transcription sentence normalized_text wrd words",
    "id": "id utterance_id utt_id utt key",
    "speaker": "speaker speaker_id spk spk_id client_id speaker_name",
    "language": "language lang locale",
    "duration": _with_units("duration"),
    "offset": _with_units("offset start start_time begin begin_time segment_start"),
    "end": _with_units("end end_time stop stop_time segment_end"),
    "channel": "channel",
    "split": "split",
}


def fold(name: str) -> str:
    """`Audio Filepath`, `audioFilePath` and `audio_filepath` are one name."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


_FOLDED = {role: [fold(name) for name in names.split()] for role, names in NAMES.items()}


@functools.lru_cache(maxsize=256)
def roles_of(names: tuple[str, ...]) -> dict[str, str]:
    """For each role that `names` fill, the name that fills it."""
    spelling = {fold(name): name for name in reversed(names)}
    roles = {}
    for role, known in _FOLDED.items():
        if (found := next((name for name in known if name in spelling), None)) is not None:
            roles[role] = spelling[found]
    return roles


@functools.lru_cache(maxsize=256)
def repeated_name(names: tuple[str, ...]) -> str | None:
    """A name in use that stands twice, so that nobody can tell which is meant."""
    folded = [fold(name) for name in names]
    return next((name for name in roles_of(names).values() if folded.count(fold(name)) > 1), None)


@functools.lru_cache(maxsize=256)
def in_milliseconds(name: str) -> bool:
    return fold(name).endswith("ms")


@functools.lru_cache(maxsize=256)
def unread_start(names: tuple[str, ...]) -> str | None:
    """A name that seems to give a segment's start, in a row that has none of the known ones."""
    if "offset" in roles_of(names):
        return None
    return next(
        (name for name in names if fold(name).startswith(("start", "begin", "onset", "offset"))), None
    )


def listed(names: Iterable[str], most: int = 12) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "") or "none"
