"""What `transcribe` reads, which is audio files, folders and corpora, and the forms in which it writes."""

import csv
import json
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from harken.audio.reading import open_clip
from harken.audio.source import Source
from harken.audio.splitting import spans_of_sound
from harken.audio.urls import is_url, redacted, url_of
from harken.console import console, progress_bar
from harken.data import discovery
from harken.data.listing import is_audio, walk
from harken.data.loading.clips import InputFormat, file_source
from harken.data.manifest import TRANSCRIPT_COLUMNS, ManifestLines, guarded
from harken.data.reading import Reading, ReadOptions
from harken.data.selection import select_rows
from harken.data.utterance import LABELLED_BY, Problem, Utterance, examples
from harken.errors import HarkenError, StoreError
from harken.files import AUDIO_SUFFIXES, expand_home, naming, replacing, require_safe_output
from harken.inference import captions
from harken.inference.recognizer import Recognizer
from harken.inference.transcription import Transcription

log = logging.getLogger(__name__)

_NOT_TEXT = AUDIO_SUFFIXES | {".xlsx", ".xls", ".ods", ".docx", ".pdf", ".parquet", ".gz", ".zip"}

PIECE_SECONDS = 20.0
_WHOLE_PIECES = 1.25  # A clip up to this many pieces long stays whole. At 25 s it fits Whisper, slowed too.


@dataclass
class Input:
    audio: str | None
    source: Source | None
    id: str | None = None
    error: str | None = None
    row: Utterance | None = None

    @property
    def name(self) -> str:
        return self.id or str(self.audio)

    def blocks(self, wanted: InputFormat, advance: Callable[[float], None]) -> Iterator[np.ndarray]:
        """A fault ends the blocks and sets `error`. `advance` gets shares of this input that add up to 1."""
        done = 0.0
        try:
            if self.source:
                seconds = _stated_seconds(self.source)
                for block in wanted.blocks(self.source):
                    yield block
                    share = min(1 - done, len(block) / wanted.sample_rate / seconds) if seconds else 0.0
                    advance(share)
                    done += share
        except StoreError:
            raise
        except HarkenError as error:
            self.error = str(error)
        advance(1 - done)


Results = Iterable[tuple[Input, Transcription]]


@progress_bar("Listing the inputs", None)
def expand(names: Sequence[str], options: ReadOptions) -> tuple[list[Input], list[Path]]:
    """The inputs, and the files that they were read from."""
    inputs, files = list[Input](), list[Path]()
    for name in names:
        files.append(path := expand_home(name))
        if discovery.is_corpus(path):
            reading = discovery.read(path, options, need_text=False)
            inputs += (rows := list(map(_from_row, reading.rows)))
            files += [*reading.depends_on, *{Path(item.row.file) for item in rows if item.row}]
            listed = {os.path.normpath(item.source.path) for item in rows if item.source}
            below = walk(path.absolute()) if path.is_dir() else ()
            recordings = [each.path / file for each in below for file in each.files if is_audio(file)]
            unlisted = [file for file in recordings if os.path.normpath(file) not in listed]
            if unlisted and not (options.where or options.limit):
                log.warning(
                    f"{name} is a corpus, and recordings that its rows do not name are passed over: "
                    f"{len(unlisted):,}, such as {examples(map(str, unlisted))}. To read one, give its path."
                )
        elif url_of(name) or ("*" in name and not path.exists()):
            if not (found := discovery.recordings_at(path)):
                raise HarkenError(f"{redacted(name)} names no recording. Mend the address or the pattern.")
            inputs += [
                Input(each, Source(each) if is_url(each) else file_source(Path(each))) for each in found
            ]
        elif not path.exists():
            fault = f"{name} does not exist. Give audio files, a folder of them, or a corpus."
            inputs.append(Input(name, None, error=fault))
        elif not path.is_dir():
            inputs.append(Input(name, file_source(path)))
        elif recordings := discovery.audio_files(path):
            inputs += [Input(str(file), file_source(file)) for file in recordings]
        else:
            raise HarkenError(f"{name} holds no file with the suffix of a recording. Name the files.")
    plain = [Utterance(it.name, "", it.source, it.name, 1) for it in inputs if it.source and not it.row]
    if options.where and plain:
        chosen = {row.id for row in select_rows(iter(plain), Reading(options, warn=True), "the audio files")}
        inputs = [item for item in inputs if item.row or not item.source or item.name in chosen]
    return inputs[: options.limit], files


def _from_row(row: Utterance | Problem) -> Input:
    if isinstance(row, Problem):
        return Input(None, None, row.id, str(row))
    path, member = row.source.path, row.source.member
    return Input(f"{path}#{member}" if member else path, row.source, row.id, row=row)


def cut(inputs: Sequence[Input], piece_seconds: float = PIECE_SECONDS) -> Iterator[Input]:
    """Inputs of a length that trains, each with a row that has its duration, or else with an error."""
    uses = Counter(item.row.id for item in inputs if item.row)  # Corpora may have the same ids.
    with progress_bar("Cutting at pauses", len(inputs)) as advance:
        for item, stem in zip(inputs, _unique_stems(inputs), strict=True):
            try:
                sources = _pieces(item.source, piece_seconds) if item.source else [None]
            except StoreError:
                raise
            except HarkenError as error:
                item.error, sources = str(error), [None]
            if not sources:
                log.warning(f"{item.name} is silent throughout, so it gets no row.")
            for number, source in enumerate(sources, 1):
                if source is None:
                    yield replace(item, source=None)
                    continue
                row = item.row or Utterance(stem, "", source, item.name, 1)
                name = stem if uses[row.id] > 1 else row.id
                row = replace(row, source=source, id=f"{name}-{number:04}" if sources[1:] else name)
                yield Input(item.audio, source, row.id, row=row)
            advance(1)


def _pieces(source: Source, piece_seconds: float) -> list[Source]:
    if source.storage == "features" or 0 < (source.duration or 0) <= _WHOLE_PIECES * piece_seconds:
        return [source]
    with open_clip(source) as clip:
        start, most = list[np.ndarray](), _WHOLE_PIECES * piece_seconds * clip.rate
        while (length := sum(map(len, start))) <= most:
            if (block := next(clip.blocks, None)) is None:
                return [replace(source, duration=round(length / clip.rate, 6))]
            start.append(block)
        spans = list(spans_of_sound(chain(start, clip.blocks), clip.rate, round(piece_seconds * clip.rate)))
    times = [((source.offset or 0) + first / clip.rate, length / clip.rate) for first, length in spans]
    return [replace(source, offset=round(at, 6), duration=round(seconds, 6)) for at, seconds in times]


def labelled_line(lines: ManifestLines, piece: Input, result: Transcription, model: str) -> str:
    """A manifest's line for a piece from `cut`, marked as model-labelled."""
    assert piece.row
    row = replace(piece.row, text=result.text, language=piece.row.language or result.language)
    labels = {"confidence": result.confidence or 0.0, "flags": result.flags or None, LABELLED_BY: model}
    return lines.line(row, duration=row.source.duration or result.segments[-1].end, **labels)


def transcribe(
    recognizer: Recognizer,
    inputs: Sequence[Input],
    batch_seconds: float,
    show_bar: bool,
    reports: bool = True,
) -> Iterator[tuple[Input, Transcription]]:
    """An input that cannot be read is reported in its turn, and does not stop the others."""
    languages = [item.row.language if item.row else None for item in inputs]
    prompts = [item.row.prompt if item.row else None for item in inputs]
    recognizer.model.require_languages(set(languages), recognizer.search)
    with progress_bar("Transcribing", len(inputs), show_bar) as advance:
        clips = (item.blocks(recognizer.input_format, advance) for item in inputs)
        results = recognizer.stream(clips, batch_seconds, languages, prompts)
        for item, result in zip(inputs, results, strict=True):
            if item.error and reports:
                console.print(f"Error: {item.error}", style="red")
            elif result.flags and reports:
                log.warning(f"The text of {item.name} is {' and '.join(result.flags)}.")
            yield item, result


def _stated_seconds(source: Source) -> float | None:
    if source.duration or source.storage != "file":
        return source.duration
    with open_clip(source) as clip:
        return clip.stated_length and clip.stated_length / clip.rate


class Output:
    """`extras` are the optional fields of JSON that were asked for."""

    def __init__(self, form: str, out: Path | None, inputs: Sequence[Input], extras: Sequence[str]) -> None:
        self._form, self._out, self._extras, self._alone = form, out, extras, len(inputs) == 1
        self._stems = dict(zip(map(id, inputs), _unique_stems(inputs), strict=True))
        self._one_file_each = form in ("srt", "vtt") and (not self._alone or bool(out and out.is_dir()))
        wanted = "a folder, for a file from each input" if self._one_file_each else "a file"
        if not out and (self._one_file_each or form == "manifest"):
            raise HarkenError(f"--format {form} needs --out, with {wanted}.")
        if out and out.exists() and out.is_dir() != self._one_file_each:
            raise HarkenError(f"--out {out} must be {wanted}. Choose another name.")
        if out and out.suffix.lower() in _NOT_TEXT and not out.is_dir():
            raise HarkenError(f"--out {out} is no name for a text file. Use a suffix such as .txt or .csv.")

    def require_safe(self, files_read: Sequence[Path]) -> None:
        if self._out:
            each = (self._out / f"{stem}.{self._form}" for stem in self._stems.values())
            # A corpus may have a file for each row, and so may the output.
            read = [file for file in files_read if not self._one_file_each or not is_audio(file.name)]
            for path in each if self._one_file_each else [self._out]:
                require_safe_output(path, read)

    def write(self, results: Results, model: str = "model") -> None:
        """No file is touched until some input has a text. A manifest names the `model` that labelled it."""
        self._model = model
        if not self._out:
            self._write_all(results, sys.stdout)
        elif self._one_file_each:
            for item, result in results:
                if not item.error:
                    self._write_file([(item, result)], self._out / f"{self._stems[id(item)]}.{self._form}")
        else:
            first, rest = [], iter(results)
            for item, result in rest:
                first.append((item, result))
                if not item.error:
                    break
            lists_errors = self._form in ("json", "csv") and not self._out.is_file()
            if lists_errors or not all(item.error for item, _ in first):
                self._write_file(chain(first, rest), self._out)

    def _write_file(self, results: Results, path: Path) -> None:
        """A new file of many results grows, and survives an interruption. Any other is replaced whole."""
        grows = not (self._alone or self._one_file_each or path.exists())
        encoding = "utf-8-sig" if self._form == "csv" else "utf-8"  # Excel needs the mark.
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            naming(path),
            nullcontext(path) if grows else replacing(path) as place,
            place.open("w", encoding=encoding, errors="backslashreplace", newline="\n") as stream,
        ):
            self._write_all(results, stream)

    def _write_all(self, results: Results, stream: TextIO) -> None:
        manifest = ManifestLines(self._out) if self._out and self._form == "manifest" else None
        table = csv.DictWriter(stream, TRANSCRIPT_COLUMNS, lineterminator="\n")
        if self._form == "csv":
            table.writeheader()
        for item, result in results:
            if self._form == "json":
                print(json.dumps(_record(item, result, self._extras)), file=stream)
            elif self._form == "csv":
                table.writerow({key: _cell(value) for key, value in _record(item, result, ()).items()})
            elif item.error or not item.source:
                continue
            elif manifest:
                stream.write(labelled_line(manifest, item, result, self._model))
            elif self._form == "text":
                print(result.text if self._alone else f"{item.name}\t{result.text}", file=stream)
            else:
                stem = self._stems[id(item)]
                stream.writelines(line + "\n" for line in getattr(captions, self._form)(result, stem))
            stream.flush()


def _record(item: Input, result: Transcription, extras: Sequence[str]) -> dict[str, Any]:
    record: dict[str, Any] = {"audio": item.audio, "text": None if item.error else result.text}
    record |= {key: value for key, value in (("id", item.id), ("error", item.error)) if value}
    if not item.error:
        fields = asdict(result) if extras else {}
        record |= {key: fields[key] for key in extras}
        record |= {key: value for key in ("language", "flags") if (value := getattr(result, key))}
    return record


def _cell(value: str | tuple[str, ...] | None) -> str:
    return guarded(" ".join(value) if isinstance(value, tuple) else value or "")


def _unique_stems(inputs: Sequence[Input]) -> Iterator[str]:
    """A name for each input that is safe as a file's."""
    taken: Counter[str] = Counter()
    for item in inputs:
        stem = first = re.sub(r"[\\/:\0]|^\.", "_", item.id or Path(item.name).stem)[-200:]
        while taken[stem.lower()]:
            taken[first.lower()] += 1
            stem = f"{first}-{taken[first.lower()]}"
        taken[stem.lower()] += 1
        yield stem
