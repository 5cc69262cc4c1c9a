"""The names that toolkits and people give to a row's fields."""

import functools
import unicodedata
from collections.abc import Iterable

from harken.data.utterance import examples

_MILLISECONDS = ("ms", "msec", "millis", "milliseconds")


def _with_units(names: str) -> str:
    units = ("", "s", "sec", "secs", "seconds", *_MILLISECONDS)
    return " ".join(f"{name}_{unit}" for name in names.split() for unit in units)


# Where a row has several names for one role, the earliest here wins.
NAMES = {
    "audio": "audio_filepath audio_path audio_file audio_filename audio wav wav_path wav_file wav_filename "
    "file_name file_path path file",
    "features": "features_filepath",
    "text": "text txt transcript transcription sentence normalized_text wrd words",
    "id": "id utterance_id utt_id utt key",
    "speaker": "speaker speaker_id spk spk_id client_id speaker_name",
    "language": "language lang locale",
    "prompt": "prompt",
    "duration": _with_units("duration"),
    "offset": _with_units("offset start start_time begin begin_time segment_start onset tmin xmin"),
    "end": _with_units("end end_time stop stop_time segment_end finish finish_time tmax xmax"),
    "channel": "channel",
    "split": "split",
}
# These count only as one of a segment's two times, since alone they often mean something else.
_PAIRED_NAMES = {
    "offset": _with_units("from") + " start_sample begin_sample",
    "end": _with_units("to") + " end_sample stop_sample",
    "duration": _with_units("dur length"),
}


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """`Audio Filepath`, `audioFilePath` and `audio_filepath` are one name."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def _by_name(table: dict[str, str]) -> dict[str, tuple[int, str]]:
    return {fold(name): (at, role) for role, names in table.items() for at, name in enumerate(names.split())}


_PLAIN, _PAIRED = _by_name(NAMES), _by_name(_PAIRED_NAMES)


@functools.lru_cache(maxsize=256)
def roles_of(names: tuple[str, ...]) -> dict[str, str]:
    """For each role that `names` fill, the name that fills it."""
    roles = _first_names(names, _PLAIN)
    onset = next((name for name in names if fold(name).startswith("onset") and fold(name) in _PLAIN), None)
    if onset and "end" not in roles and fold(roles["offset"]).startswith("offset"):
        roles |= {"offset": onset, "end": roles["offset"]}  # In phonetics the offset is the end.
    both = _first_names(names, _PAIRED) | roles
    ends = [both[role] for role in ("offset", "end", "duration") if role in both][:2]
    is_pair = "offset" in both and len(ends) == 2 and in_samples(ends[0]) == in_samples(ends[1])
    return both if is_pair else roles


def _first_names(names: tuple[str, ...], known: dict[str, tuple[int, str]]) -> dict[str, str]:
    found = sorted((name for name in names if fold(name) in known), key=lambda name: known[fold(name)])
    return {known[fold(name)][1]: name for name in reversed(found)}


def places_audio(name: str) -> bool:
    """Whether the name says which audio a row has. Such a field would mislead once the row is rewritten."""
    role = _PLAIN.get(fold(name), (0, ""))[1]
    return role in ("audio", "features", "offset", "end", "duration", "channel") or (
        fold(name) in _PAIRED and in_samples(name)
    )


@functools.lru_cache(maxsize=256)
def other_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Those that are kept as a row's other fields. `from` and its like are, unless they hold a time."""
    used = {name for role, name in roles_of(names).items() if role != "split" and not is_ambiguous(name)}
    return tuple(name for name in names if name and name not in used and not places_audio(name))


def is_ambiguous(name: str) -> bool:
    return fold(name) in _PAIRED and not in_samples(name)


def in_samples(name: str) -> bool:
    return fold(name).endswith("sample")


def in_milliseconds(name: str) -> bool:
    return fold(name).removeprefix("from").endswith(_MILLISECONDS)  # Not `from_s`.


@functools.lru_cache(maxsize=256)
def repeated_name(names: tuple[str, ...]) -> str | None:
    """A name in use that stands twice, so that nobody can tell which is meant."""
    folded = [fold(name) for name in names]
    return next((name for name in roles_of(names).values() if folded.count(fold(name)) > 1), None)


def listed(names: Iterable[str]) -> str:
    return examples((repr(name[:40]) for name in names), 12) or "none"
