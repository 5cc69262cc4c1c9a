"""The names that toolkits and people give to a manifest's keys and a table's columns."""

import functools
import unicodedata
from collections.abc import Iterable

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
    "duration": "duration duration_s duration_sec duration_seconds",
    "offset": "offset offset_s start start_s start_sec start_seconds start_time begin_time",
    "end": "end end_s end_sec end_seconds end_time stop",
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


def listed(names: Iterable[str], most: int = 12) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "") or "none"
