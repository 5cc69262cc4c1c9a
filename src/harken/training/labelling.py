"""Audio with no text becomes a manifest: cut to lengths that train and, given a teacher, labelled.

The work is kept in a folder, part by part. So it resumes after a kill, and any number of devices and
processes share it, each taking the next part that no other has locked. A part is named after
what it holds, so another threshold, or one more recording, does not cost the labels that are made.
"""

import hashlib
import json
import logging
import math
import shutil
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from pathlib import Path

import filelock
import numpy as np

from harken.audio import remote
from harken.audio.urls import is_url
from harken.console import progress_bar
from harken.data.audit.cache import source_stamp
from harken.data.manifest import ManifestLines
from harken.data.reading import ReadOptions
from harken.data.screening import describe_seconds
from harken.errors import HarkenError
from harken.files import cache_folder, replacing
from harken.inference.model_folder import model_files
from harken.inference.recognizer import BATCH_SECONDS, Recognizer
from harken.inference.transcribing import PIECE_SECONDS, Input, cut, expand, labelled_line, transcribe

log = logging.getLogger(__name__)

_PART_ROWS = 100
"""On average. A part ends at a piece whose id hashes so, which holds when others come or go."""


@dataclass(frozen=True)
class Labelling:
    setting: str
    """`unlabelled` or `replay`, the setting under `data` that names the audio."""
    paths: Sequence[Path]
    options: ReadOptions
    max_lost_share: float
    teacher: str | None = None
    task: str | None = None
    """For a teacher that can also translate."""
    min_confidence: float = 0.0
    piece_seconds: float = PIECE_SECONDS
    most_seconds: float = math.inf
    """Beyond this much audio, inputs are drawn at random."""

    def manifest(self, root: Path | None, devices: Sequence[str], resumes: bool) -> Path:
        """Without a `root`, the work is kept in the cache. A run that `resumes` keeps the rows it has."""
        name = "labelled.jsonl" if self.teacher else "pieces.jsonl"
        if root and resumes and (root / self.setting / name).exists():
            return root / self.setting / name
        inputs = expand([str(path) for path in self.paths], self.options)[0]
        stamps = _stamps(inputs, asks_stores=self.most_seconds == math.inf)  # A draw reads few of them.
        key = self._digest(self, [(item.source, item.row) for item in inputs], stamps)
        folder = root / self.setting if root else cache_folder() / "labels" / key
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock, stamp = filelock.FileLock(folder.with_suffix(".lock")), folder / "key"
        with lock:
            if folder.exists() and not stamp.exists() and any(folder.iterdir()):
                raise HarkenError(f"{folder} exists, and Harken did not write it. Choose another run_dir.")
            if not (stamp.exists() and stamp.read_text() == key):
                folder.mkdir(exist_ok=True)
                stamp.write_text("")
                for stale in set(folder.iterdir()) - {stamp, folder / "parts", folder / "pieces.audio"}:
                    shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
                (folder / "remap.json").write_text(json.dumps(self.options.remap))
                self._write_pieces(inputs, folder / "pieces.jsonl")
                stamp.write_text(key)
        if not (folder / name).exists():
            parts = self._label(folder, devices)
            with lock:
                self._filter(parts, folder / name)
        return folder / name

    def options_for(self, manifest: Path) -> ReadOptions:
        """Its paths are remapped already, by the rules with which it was made."""
        rules = manifest.with_name("remap.json")
        applied = json.loads(rules.read_text()) if rules.exists() else []
        later = tuple(rule for rule in self.options.remap if rule not in applied)
        return self.options.model_copy(update={"remap": later})

    def _digest(self, *facts: object) -> str:
        """Also changes with the teacher's files."""
        teacher = self.teacher and [file.stat().st_mtime_ns for file in sorted(model_files(self.teacher))]
        return hashlib.sha256(ascii((self.teacher, teacher, self.task, facts)).encode()).hexdigest()[:16]

    def _parts(self, pieces: Sequence[Input], folder: Path) -> dict[Path, Sequence[Input]]:
        ends = (at for at, it in enumerate(pieces, 1) if zlib.crc32(it.name.encode()) % _PART_ROWS == 0)
        rows = [piece.row and replace(piece.row, file="", line=0) for piece in pieces]
        stamps = _stamps(pieces)
        spans = starmap(slice, pairwise(sorted({0, *ends, len(pieces)})))
        return {folder / self._digest(rows[span], stamps[span]): pieces[span] for span in spans}

    def _write_pieces(self, inputs: Sequence[Input], file: Path) -> None:
        if self.most_seconds < math.inf:
            inputs = [inputs[index] for index in np.random.default_rng(0).permutation(len(inputs))]
        lines, seconds, faults, count = ManifestLines(file), 0.0, [], 0
        with replacing(file) as draft, draft.open("w", encoding="utf-8") as stream:
            for piece in cut(inputs, self.piece_seconds):
                count += 1
                if not piece.row or piece.error:
                    faults.append(f"{piece.error}")
                    continue
                stream.write(lines.line(replace(piece.row, text="")))
                if (seconds := seconds + (piece.row.source.duration or 0.0)) >= self.most_seconds:
                    log.info(f"data.{self.setting} is not read beyond {describe_seconds(seconds)}.")
                    break
            self._report(faults, count, "cannot be read")

    def _label(self, folder: Path, devices: Sequence[str]) -> list[Path]:
        parts = self._parts(expand([str(folder / "pieces.jsonl")], ReadOptions())[0], folder / "parts")
        if not (waiting := [file for file in parts if not file.exists()]):
            return list(parts)
        (folder / "parts").mkdir(exist_ok=True)
        teachers, stop = [self._load_teacher(device) for device in devices], threading.Event()
        done = len(parts) - len(waiting)
        log.info(f"{self.teacher} labels data.{self.setting}. {done} of its {len(parts)} parts are done.")

        def work(teacher: Recognizer, advance: Callable[[float], None]) -> None:
            for timeout in (0, -1):  # The second pass waits for the others, and takes over from a dead one.
                for file in waiting:
                    with suppress(filelock.Timeout), filelock.FileLock(f"{file}.lock", timeout):
                        if not (file.exists() or stop.is_set()):
                            self._write_part(teacher, parts[file], file, advance)

        with (
            progress_bar("Labelling", sum(len(parts[file]) for file in waiting)) as advance,
            ThreadPoolExecutor(len(teachers)) as pool,
        ):
            others = [pool.submit(work, teacher, advance) for teacher in teachers[1:]]
            try:
                work(teachers[0], advance)
            finally:
                stop.set()
            for other in others:
                other.result()
        return list(parts)

    def _load_teacher(self, device: str) -> Recognizer:
        try:
            teacher = Recognizer.load(self.teacher or "", device)
        except HarkenError as error:
            raise HarkenError(f"data.{self.setting} needs a model that can label it. {error}") from None
        return teacher.with_options(timestamps=teacher.model.has_word_times, task=self.task)

    def _write_part(
        self, teacher: Recognizer, pieces: Sequence[Input], file: Path, advance: Callable[[float], None]
    ) -> None:
        lines = ManifestLines(file.parents[1] / "labelled.jsonl")
        with replacing(file) as draft, draft.open("w", encoding="utf-8") as stream:
            for piece, result in transcribe(teacher, pieces, BATCH_SECONDS, show_bar=False, reports=False):
                fault = json.dumps({"id": piece.id, "error": piece.error}) + "\n"
                stream.write(fault if piece.error else labelled_line(lines, piece, result, teacher.name))
                advance(1)

    def _filter(self, parts: Sequence[Path], file: Path) -> None:
        counts, faults, rejects = Counter[str | None](), [], file.with_name("rejected.jsonl")
        with (
            replacing(file) as draft,
            draft.open("w", encoding="utf-8") as kept,
            rejects.open("w", encoding="utf-8") as rejected,
        ):
            for line in _lines(parts):
                row = json.loads(line)
                faults += [row["error"]] if "labelled_by" not in row else []
                counts[why := self._objection(row)] += 1
                (rejected if why else kept).write(line)
            self._report(faults, counts.total(), "could not be labelled")
            reasons = ", ".join(f"{count:,} {why}" for why, count in counts.items() if why)
            others = f" The others are in {rejects}: {reasons}." if reasons else ""
            summary = (
                f"{counts[None]:,} of the {counts.total():,} rows of data.{self.setting} are kept.{others}"
            )
            if not counts[None]:
                raise HarkenError(f"{summary} Give it speech that {self.teacher} can transcribe.")
            log.info(summary)

    def _objection(self, row: dict[str, object]) -> str | None:
        if "labelled_by" not in row:
            return "unreadable"
        if row.get("flags"):
            return "capped or looping"
        if not str(row["text"]).strip():
            return "with no words"
        return "under data.min_confidence" if float(str(row["confidence"])) < self.min_confidence else None

    def _report(self, faults: Sequence[str], total: int, fate: str) -> None:
        listed = "".join(f"\n  {fault}" for fault in faults[:10])
        message = f"{len(faults):,} of the {total:,} clips of data.{self.setting} {fate}:{listed}"
        if not total:
            raise HarkenError(f"data.{self.setting} holds nothing but silence. Give it speech.")
        if len(faults) == total or len(faults) > self.max_lost_share * total:
            raise HarkenError(f"{message}\nMend them, or raise data.max_lost_share to use the rest.")
        if faults:
            log.warning(message)


def _stamps(inputs: Sequence[Input], asks_stores: bool = True) -> list[int]:
    """Each changes with its audio, and when that can be read again."""
    urls = list({it.source.path for it in inputs if asks_stores and it.source and is_url(it.source.path)})
    versions = dict(zip(urls, remote.versions(urls), strict=True))
    return [versions.get(it.source.path) or source_stamp(it.source) if it.source else 0 for it in inputs]


def _lines(files: Sequence[Path]) -> Iterator[str]:
    for file in files:
        with file.open(encoding="utf-8") as stream:
            yield from stream
