"""Praat's TextGrids and ELAN's files, with named tiers. A line is an annotation's number in its tier."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from harken.data.formats.timed.cues import Cue, without_tags
from harken.data.listing import composed
from harken.data.reading import Reading
from harken.data.utterance import shown
from harken.errors import HarkenError
from harken.extras import require
from harken.text.writing import join_texts
from harken.textfiles import read_lines

Annotation = tuple[float, float, str]

_NAMES_A_SPEAKER = re.compile(r".*@(.+)|(.+) - (?:words|utterances)")  # Fieldworkers' way, and aligners'.


class ChoiceNeeded(HarkenError):
    """It concerns the whole corpus, and not one file."""

    def __init__(self, cause: str, choices: dict[str, str]) -> None:
        listed = "".join(f"\n  {name}: {example}" for name, example in choices.items())
        super().__init__(
            f"{cause}. Choose what was said with --tier NAME (in training, data.tier), which may be "
            f"repeated and may hold *:{listed}"
        )


@dataclass(frozen=True)
class _Tier:
    name: str
    annotations: list[Annotation]
    participant: str | None = None


def is_chosen(name: str, reading: Reading) -> bool:
    patterns = (composed(pattern).casefold().replace("[", "[[]") for pattern in reading.options.tier)
    return any(fnmatchcase(composed(name).casefold(), pattern) for pattern in patterns)


def read_textgrid(path: Path, reading: Reading) -> list[Cue]:
    praat, errors = (require(f"praatio.utilities.{name}", "tiers") for name in ("textgrid_io", "errors"))
    text = "".join(f"{line}\n" for _, line in read_lines(path, keep_blank=True))
    try:
        found = [it for it in praat.parseTextgridStr(text, True)["tiers"] if it["class"] == "IntervalTier"]
        tiers = [_Tier(it["name"], [(float(a), float(b), c) for a, b, c in it["entries"]]) for it in found]
    except (errors.PraatioException, ValueError, LookupError, TypeError, AttributeError):
        raise HarkenError(f"{path} is not a whole TextGrid. In Praat, save it as a text file.") from None
    for tier, stated in zip(tiers, found, strict=True):
        if tier.annotations and (end := tier.annotations[-1][1]) < stated["xmax"] - 0.01:
            reading.note(f"{path} may be cut short: '{tier.name}' ends at {end:g} s of {stated['xmax']:g}.")
    return _cues(path, tiers, reading)


class Elan:
    def __init__(self, path: Path) -> None:
        self._path, pympi = path, require("pympi", "tiers")
        try:
            self._file = pympi.Eaf(path, suppress_version_warning=True)
        except Exception:  # pympi raises no narrower kind.
            raise HarkenError(
                f"{path} is not a whole ELAN file. Open it in ELAN and save it again."
            ) from None

    @property
    def media(self) -> dict[str, float]:
        """The linked recordings' file names, sound first, each with the second at which the times start."""
        linked = sorted(self._file.media_descriptors, key=lambda it: "audio" not in it.get("MIME_TYPE", ""))
        names = (re.split(r"[/\\]", unquote(it.get("MEDIA_URL", "")))[-1] for it in linked)
        return {name: float(it.get("TIME_ORIGIN", 0)) / 1000 for name, it in zip(names, linked, strict=True)}

    def cues(self, origin: float, reading: Reading) -> list[Cue]:
        tiers = []
        for name, (*_, attributes, _) in self._file.tiers.items():
            annotations = [(origin + start, origin + end, text) for start, end, text in self._timed(name)]
            tiers.append(_Tier(name, annotations, attributes.get("PARTICIPANT")))
        return _cues(self._path, tiers, reading)

    def _timed(self, tier: str) -> list[Annotation]:
        """Parts of an annotation, such as its words, may have no times of their own, and are then one."""
        aligned, references, *_ = self._file.tiers[tier]
        parts: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for start, end, text, _ in aligned.values():
            parts[start, end].append(text or "")
        for parent, text, *_ in references.values():
            parts[self._span_of(parent)].append(text or "")
        times, annotations = self._file.timeslots, list[Annotation]()
        now, texts = 0, list[str]()
        for (start, end), said in parts.items():
            now = now if times.get(start) is None else times[start]
            texts += said
            if times.get(end) is not None:
                annotations.append((now / 1000, times[end] / 1000, join_texts(texts)))
                now, texts = times[end], []
        # With no end, what is left is reported as a bad segment.
        return [*annotations, (now / 1000, now / 1000, join_texts(texts))]

    def _span_of(self, annotation: str) -> tuple[Any, ...]:
        for _ in self._file.tiers:
            if annotation not in self._file.annotations:
                break
            aligned, references, *_ = self._file.tiers[self._file.annotations[annotation]]
            if annotation in aligned:
                return tuple(aligned[annotation][:2])
            annotation = references[annotation][0]
        raise HarkenError(f"{self._path}: the annotation {annotation} has no times. Mend it in ELAN.")


def _cues(path: Path, tiers: Sequence[_Tier], reading: Reading) -> list[Cue]:
    firsts = {tier.name: next((text for *_, text in tier.annotations if text.strip()), "") for tier in tiers}
    filled = {name: shown(text) for name, text in firsts.items() if text}
    if not reading.options.tier and len(filled) > 1:
        raise ChoiceNeeded(f"{path} has several tiers with text", filled)
    chosen = [tier for tier in tiers if not reading.options.tier or is_chosen(tier.name, reading)]
    if reading.options.tier and not chosen:
        raise HarkenError(
            f"{path} has none of the tiers asked for, only {', '.join(filled)}. Add --tier NAME."
        )
    for pattern in reading.options.tier:
        if "*" not in pattern and pattern.casefold() not in map(str.casefold, firsts):
            reading.note(f"Some files have no tier '{pattern}'.")
    cues, are_several = [], sum(tier.name in filled for tier in chosen) > 1
    for tier in chosen:
        named = _NAMES_A_SPEAKER.fullmatch(tier.name)
        speaker = tier.participant or (named[1] or named[2] if named else tier.name if are_several else None)
        cues += [
            Cue(
                start,
                end,
                without_tags(text),
                number,
                speaker and composed(speaker),
                None,
                {"tier": tier.name},
            )
            for number, (start, end, text) in enumerate(tier.annotations, 1)
            if text.strip()
        ]
    return sorted(cues, key=lambda cue: cue.start)
