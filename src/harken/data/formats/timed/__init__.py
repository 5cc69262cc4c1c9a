"""Long recordings with timed text beside them: subtitles, tiers of annotations, or STM."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from harken.audio.reading import AudioError, open_clip
from harken.audio.source import Source
from harken.data.formats import values
from harken.data.formats.timed.cues import Cue, CuedUtterance, joined, overlapped, timeline_of
from harken.data.formats.timed.stm import read_stm
from harken.data.formats.timed.subtitles import read_srt, read_vtt
from harken.data.formats.timed.tiers import ChoiceNeeded, Elan, is_chosen, read_textgrid
from harken.data.listing import Listing, composed, is_audio, stem_of, suffix_of
from harken.data.reading import File, Reading, Rows
from harken.data.utterance import BadRow, Problem, shown
from harken.errors import HarkenError, StoreError
from harken.text.writing import join_texts

SUFFIXES = (".eaf", ".textgrid", ".stm", ".vtt", ".srt")
"""Where a recording has several, the earliest here is read."""
_MEDIA_FOLDERS = ("audio", "audios", "wav", "wavs", "sph", "flac", "video", "videos", "media", "recordings")
_LANGUAGE = re.compile(r"[a-z]{2}(-[A-Z]\w{1,3})?")
_LONGEST_SECONDS = 30


def is_timed_text(name: str) -> bool:
    return suffix_of(name) in SUFFIXES


def read(file: File, reading: Reading) -> Rows | None:
    if not is_timed_text(file.path.name):
        return None
    return TimedTexts(file.path.parent, _near([file.path], reading), reading).read_file(file.path)


def read_matches(top: Path, texts: Sequence[Path], reading: Reading) -> Rows:
    """The files that a pattern matches below `top` are one corpus, as those of a folder are."""
    return TimedTexts(top, _near(texts, reading), reading).read_all(texts, set())


def lists_recordings(path: Path) -> bool:
    """Whether it is the STM file of a set, and not that of the one recording that it is named for."""
    first = next(read_stm(path), None) if suffix_of(path.name) == ".stm" else None
    return bool(first and composed(first[0]) != composed(stem_of(path.name)))


def texts_in(listings: Iterable[Listing]) -> list[Path]:
    return [listing.path / name for listing in listings for name in listing.files if is_timed_text(name)]


def _near(texts: Sequence[Path], reading: Reading) -> list[Listing]:
    """The folders in which their recordings may lie."""
    homes = dict.fromkeys(folder for text in texts for folder in (text.parent, text.parent.parent))
    near = dict.fromkeys(home / name for home in homes for name in ("", *_MEDIA_FOLDERS))
    reading.depends_on += near
    return list(map(Listing.of, near))


@dataclass(frozen=True)
class _Pair:
    text: Path
    recording: Path | None
    version: str = ""
    """What tells a recording's subtitles apart: `en` in `talk.en.srt`."""


class TimedTexts:
    """Pairs timed text with the recordings in some folders. `used` collects those that it has read."""

    def __init__(self, top: Path, listings: Sequence[Listing], reading: Reading) -> None:
        self._top, self._reading = top, reading
        self._claimed: set[Path] = set()
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for listing in listings:
            for stem, name in listing.audio_by_stem.items():
                self._by_stem[stem].append(listing.path / name)
        self.used: set[Path] = set()

    def read_all(self, texts: Sequence[Path], transcribed: set[Path]) -> Rows:
        """A file that cannot be read is one problem. The recordings in `transcribed` are passed over."""
        found = ((text, self._pair(text).recording) for text in texts)
        self._claimed = {
            recording for text, recording in found if recording and recording.parent == text.parent
        }
        by_recording: dict[Path, list[_Pair]] = defaultdict(list)
        for each in map(self._pair, texts):
            by_recording[each.recording or each.text].append(each)
        for recording, pairs in by_recording.items():
            if recording in transcribed:
                continue
            self.used.add(recording)
            pair = pairs[0]
            try:
                pair = self._choose(pairs)
                self._reading.depends_on.append(pair.text)
                yield from self._read(pair, transcribed)
            except (ChoiceNeeded, StoreError):
                raise
            except (HarkenError, OSError) as error:
                yield _problem(pair.text, error)

    def read_file(self, path: Path) -> Rows:
        return self._read(self._pair(path), set())

    def _find(self, name: str, text: Path) -> Path | None:
        """The recording beside the text, or else the nearest of that name. `name` may have its suffix.

        One that has a text beside it is no other's, since names such as `intro` recur.
        """
        found = self._by_stem.get(composed(stem_of(name) if is_audio(name) else name), [])
        if beside := [path for path in found if path.parent == text.parent]:
            return beside[0]
        free = [path for path in found if path not in self._claimed]
        nearest = next(filter(None, ([it for it in free if up in it.parents] for up in text.parents)), [])
        return nearest[0] if len(nearest) == 1 else None

    def _pair(self, text: Path) -> _Pair:
        stem = stem_of(text.name.removesuffix(".gz"))
        if suffix_of(text.name) == ".stm":  # Its lines name their recordings, which may be this one.
            return _Pair(text, self._find(stem, text))
        name = stem
        while name and not (recording := self._find(name, text)):
            name = stem_of(name)
        return _Pair(text, recording, stem[len(name) + 1 :]) if name else _Pair(text, None)

    def _choose(self, pairs: list[_Pair]) -> _Pair:
        if self._reading.options.tier and any(suffix_of(it.text.name) in (".vtt", ".srt") for it in pairs):
            chosen = [pair for pair in pairs if is_chosen(pair.version, self._reading)]
            others = ", ".join(dict.fromkeys(pair.version for pair in pairs))
            if not (pairs := chosen or [pair for pair in pairs if not pair.version]):
                raise HarkenError(
                    f"The recording has no version that was asked for, only {others}. Add --tier."
                )
        if len(versions := {pair.version or "''": pair.text.name for pair in pairs}) > 1:
            raise ChoiceNeeded(f"{pairs[0].recording} has several versions of its text", versions)
        pairs = sorted(pairs, key=lambda pair: SUFFIXES.index(suffix_of(pair.text.name)))
        if pairs[1:]:
            first, second = (suffix_of(pair.text.name) for pair in pairs[:2])
            if first == second:
                raise HarkenError(
                    f"{pairs[0].text} and {pairs[1].text} have one recording, {pairs[0].recording}. "
                    "Put each beside its own."
                )
            self._reading.note(f"Where a recording has both, its {first} is read and its {second} is not.")
        return pairs[0]

    def _read(self, pair: _Pair, transcribed: set[Path]) -> Rows:
        path, recording, kind = pair.text, pair.recording, suffix_of(pair.text.name)
        if kind == ".stm":
            yield from self._read_stm(path, transcribed)
            return
        if kind == ".eaf":
            elan = Elan(path)
            linked = {name: self._find(name, path) for name in elan.media}
            recording = recording or next(filter(None, linked.values()), None)
        if recording is None:
            raise HarkenError(f"{path} has no recording. Put one of the same name beside it.")
        if recording in transcribed:
            return
        if kind == ".eaf":
            # A video and its sound may share a stem, and each has its own origin.
            names = [recording.name, *(name for name, found in linked.items() if found == recording)]
            origin = next((elan.media[name] for name in names if name in elan.media), 0.0)
            cues = elan.cues(origin, self._reading)
        elif kind == ".textgrid":
            cues = read_textgrid(path, self._reading)
        else:
            cues = read_vtt(path) if kind == ".vtt" else read_srt(path)
        if not any(cue.has_words for cue in cues):
            raise HarkenError(f"{path} holds no words. Write them, or move it and its recording away.")
        code = pair.version.partition(".")[0]
        runs = joined(cues, self._reading.options.segment_seconds)
        yield from self._rows(runs, path, recording, code if _LANGUAGE.fullmatch(code) else None)

    def _read_stm(self, path: Path, transcribed: set[Path]) -> Rows:
        """Its segments are utterances already, by which a test set is defined, so they are not joined."""
        by_name: dict[str, list[Cue]] = defaultdict(list)
        for name, cue in read_stm(path):
            if isinstance(cue, Problem):
                yield cue
            elif cue.has_words:
                by_name[name].append(cue)
        for name, cues in by_name.items():
            if not (recording := self._find(name, path)):
                fault = f"No one recording near the file is named {shown(name)}. Put it beside the file."
                for cue in cues:
                    problem = BadRow("missing_audio", fault).at(path, cue.line)
                    yield self._reading.described(problem, _labels(cue, name, None))
            elif recording not in transcribed:
                yield from self._rows(([cue] for cue in cues), path, recording, None)

    def _rows(self, runs: Iterable[Sequence[Cue]], path: Path, recording: Path, language: str | None) -> Rows:
        self.used.add(recording)
        self._reading.depends_on.append(recording)
        seconds, width = _length_and_channels(recording)
        is_inside = recording.is_relative_to(self._top)
        name = recording.relative_to(self._top).as_posix() if is_inside else recording.name
        runs = list(runs)
        # A cue may stay on the screen after the sound ends. If one starts there, the sound is cut short.
        if any(cue.start >= seconds for run in runs for cue in run):
            runs = [[*part] for run in runs for _, part in groupby(run, lambda cue: cue.end > seconds)]
            seconds = math.inf
        crossed = overlapped([cue for run in runs for cue in run])
        for earlier, run in zip([(), *runs], runs, strict=False):
            first, channel = run[0], run[0].channel if width > 1 else None
            start, end = min(cue.start for cue in run), max(cue.end for cue in run)
            try:
                duration = values.span(start, min(end, seconds))
            except BadRow as fault:
                yield self._reading.described(fault.at(path, first.line), _labels(first, name, language))
                continue
            if duration > max(_LONGEST_SECONDS, self._reading.options.segment_seconds):
                remedy = "`harken align MODEL DATA --segments OUT.jsonl` cuts them"
                self._reading.note(f"Some cues last over {_LONGEST_SECONDS} s, and are kept whole. {remedy}.")
            id = f"{name}@{start:.3f}+{duration:.3f}" + ("" if channel is None else f"#{channel}")
            fields = {"recording": name, **first.fields, "overlap": not crossed.isdisjoint(run)}
            if fields["overlap"]:
                id += f":{first.speaker}"
                remedy = "--where 'overlap != true' (in training, data.where) leaves those rows out"
                self._reading.note(f"Speakers sometimes talk at once, and a row has one's words. {remedy}.")
            source = Source(str(recording), offset=start, duration=duration, channel=channel)
            text, place = join_texts(cue.text for cue in run), (str(path), first.line)
            timeline = timeline_of(run, earlier, start, duration)
            yield CuedUtterance(
                id,
                text,
                source,
                *place,
                first.speaker,
                language,
                None,
                fields,
                name,
                (*run,),
                timeline=timeline,
            )


def _labels(cue: Cue, recording: str, language: str | None) -> dict[str, Any]:
    return {**cue.fields, "recording": recording, "speaker": cue.speaker, "language": language}


def _length_and_channels(recording: Path) -> tuple[float, int]:
    with suppress(AudioError), open_clip(Source(str(recording))) as clip:  # The audit reports any fault.
        return (clip.stated_length or 0) / clip.rate, clip.width
    return 0.0, 1


def _problem(path: Path, error: Exception) -> Problem:
    """The line that the error names becomes the problem's."""
    placed = re.fullmatch(rf"{re.escape(str(path))}:(\d+): (.*)", str(error), re.DOTALL)
    line, message = (int(placed[1]), placed[2]) if placed else (1, str(error))
    return BadRow("unreadable_text", message).at(path, line)
