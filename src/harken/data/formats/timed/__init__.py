"""Long recordings with timed text beside them: subtitles, tiers of annotations, or STM."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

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
    home = file.path.parent
    near = [home, *(parent / name for parent in (home, home.parent) for name in _MEDIA_FOLDERS), home.parent]
    reading.depends_on += near
    texts = TimedTexts(home, [Listing.of(folder) for folder in dict.fromkeys(near)], reading)
    return texts.read_file(file.path)


@dataclass(frozen=True)
class _Pair:
    text: Path
    recording: Path | None
    version: str = ""
    """What tells a recording's subtitles apart: `en` in `talk.en.srt`."""


class TimedTexts:
    """Pairs timed text with the recordings in some folders. `used` collects those that it has read."""

    def __init__(self, top: Path, listings: Sequence[Listing], reading: Reading) -> None:
        self._top, self._listings, self._reading = top, listings, reading
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for listing in listings:
            for stem, name in listing.audio_by_stem.items():
                self._by_stem[stem].append(listing.path / name)
        self.used: set[Path] = set()

    def read_all(self, transcribed: set[Path]) -> Rows:
        """A file that cannot be read is one problem. The recordings in `transcribed` are passed over."""
        files = (it.path / name for it in self._listings for name in it.files if is_timed_text(name))
        by_recording: dict[Path, list[_Pair]] = defaultdict(list)
        for each in map(self._pair, files):
            by_recording[each.recording or each.text].append(each)
        for recording, pairs in by_recording.items():
            if recording in transcribed or not (pair := self._choose(pairs)):
                continue
            if pair.recording:
                self.used.add(pair.recording)
            self._reading.depends_on.append(pair.text)
            try:
                yield from self._read(pair, transcribed)
            except (ChoiceNeeded, StoreError):
                raise
            except (HarkenError, OSError) as error:
                yield _problem(pair.text, error)

    def read_file(self, path: Path) -> Rows:
        return self._read(self._pair(path), set())

    def _find(self, name: str, text: Path) -> Path | None:
        """The recording beside the text, or else the only one of that name. `name` may have its suffix."""
        found = self._by_stem.get(composed(stem_of(name) if is_audio(name) else name), [])
        found = [path for path in found if path.parent == text.parent] or found
        return found[0] if len(found) == 1 else None

    def _pair(self, text: Path) -> _Pair:
        stem = stem_of(text.name.removesuffix(".gz"))
        if suffix_of(text.name) == ".stm":  # Its lines name their recordings, which may be this one.
            return _Pair(text, self._find(stem, text))
        name = stem
        while name and not (recording := self._find(name, text)):
            name = stem_of(name)
        return _Pair(text, recording, stem[len(name) + 1 :]) if name else _Pair(text, None)

    def _choose(self, pairs: list[_Pair]) -> _Pair | None:
        if self._reading.options.tier and any(suffix_of(it.text.name) in (".vtt", ".srt") for it in pairs):
            chosen = [pair for pair in pairs if is_chosen(pair.version, self._reading)]
            pairs = chosen or [pair for pair in pairs if not pair.version]
        if len(versions := {pair.version or "''": pair.text.name for pair in pairs}) > 1:
            raise ChoiceNeeded(f"{pairs[0].recording} has several versions of its text", versions)
        pairs = sorted(pairs, key=lambda pair: SUFFIXES.index(suffix_of(pair.text.name)))
        if pairs[1:]:
            first, second = (suffix_of(pair.text.name) for pair in pairs[:2])
            self._reading.note(f"Where a recording has both, its {first} is read and its {second} is not.")
        return pairs[0] if pairs else None

    def _read(self, pair: _Pair, transcribed: set[Path]) -> Rows:
        path, recording, kind = pair.text, pair.recording, suffix_of(pair.text.name)
        if kind == ".stm":
            yield from self._read_stm(path, transcribed)
            return
        if kind == ".eaf":
            elan = Elan(path)
            linked = {self._find(name, path): origin for name, origin in elan.media.items()}
            recording = recording or next(filter(None, linked), None)
        if recording is None:
            raise HarkenError(f"{path} has no recording. Put one of the same name beside it.")
        if recording in transcribed:
            return
        if kind == ".eaf":
            cues = elan.cues(linked.get(recording, 0.0), self._reading)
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
                yield from (BadRow("missing_audio", fault).at(path, cue.line) for cue in cues)
            elif recording not in transcribed:
                yield from self._rows(([cue] for cue in cues), path, recording, None)

    def _rows(self, runs: Iterable[Sequence[Cue]], path: Path, recording: Path, language: str | None) -> Rows:
        self.used.add(recording)
        self._reading.depends_on.append(recording)
        seconds, width = _length_and_channels(recording)
        is_inside = recording.is_relative_to(self._top)
        name = recording.relative_to(self._top).as_posix() if is_inside else recording.name
        runs = list(runs)
        crossed = overlapped([cue for run in runs for cue in run])
        for earlier, run in pairwise([(), *runs]):
            first, channel = run[0], run[0].channel if width > 1 else None
            start, end = min(cue.start for cue in run), max(cue.end for cue in run)
            try:  # The last cue may stay on the screen for longer than the sound lasts.
                duration = values.span(start, min(end, seconds) if start < seconds else end)
            except BadRow as fault:
                yield fault.at(path, first.line)
                continue
            if duration > max(_LONGEST_SECONDS, self._reading.options.segment_seconds):
                remedy = "`harken align MODEL DATA --segments OUT.jsonl` cuts them"
                self._reading.note(f"Some cues last over {_LONGEST_SECONDS} s, and are kept whole. {remedy}.")
            id = f"{name}@{start:.3f}+{duration:.3f}" + ("" if channel is None else f"#{channel}")
            fields = {"recording": name, **first.fields}
            if not crossed.isdisjoint(run):
                id, fields["overlap"] = f"{id}:{first.speaker}", True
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


def _length_and_channels(recording: Path) -> tuple[float, int]:
    with suppress(AudioError), open_clip(Source(str(recording))) as clip:  # The audit reports any fault.
        return (clip.stated_length or 0) / clip.rate, clip.width
    return 0.0, 1


def _problem(path: Path, error: Exception) -> Problem:
    """The line that the error names becomes the problem's."""
    placed = re.fullmatch(rf"{re.escape(str(path))}:(\d+): (.*)", str(error), re.DOTALL)
    line, message = (int(placed[1]), placed[2]) if placed else (1, str(error))
    return BadRow("unreadable_text", message).at(path, line)
