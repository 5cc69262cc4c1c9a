"""Gathers what the page shows (scores, where the errors are, curves) and fills in its template."""

import base64
import csv
import io
import json
import math
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import soundfile

from harken.audio.reading import AudioError, open_clip
from harken.audio.resampling import resample
from harken.audio.source import Source
from harken.data.audit.suspects import Suspect
from harken.data.corpus import Corpus
from harken.data.selection import as_number, as_text, spelling_in
from harken.files import replacing
from harken.scoring import Score, Transcript
from harken.scoring.scores import METRIC_NAMES, Edits, Metric, count_edits, side_by_side, units
from harken.text.normalizers import Normalizer

_NUM_WORST, _NUM_CONFUSIONS, _NUM_LEFT_OUT = 10, 15, 20
_FEW_VALUES, _NUM_BANDS = 12, 5
_NUM_SUSPECTS = 100
_AUDIO_SECONDS, _AUDIO_RATE = 40, 16000
_DURATION_EDGES = 1, 2, 4, 8, 16, 32
_CURVES = {
    "loss": "Loss for each token",
    "dev_wer": "Dev WER, %",
    "dev_mixed_error_rate": "Dev mixed error rate, %",
    "lr": "Learning rate",
    "audio_s_per_s": "Audio-seconds a second",
    "grad_norm": "Gradient norm",
    "blank_share": "Share of blank frames",
}
_MOST_POINTS = 400

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class ScoredSet:
    name: str
    corpus: Corpus
    transcripts: Sequence[Transcript]
    """In the order of the corpus."""
    score: Score


@dataclass(frozen=True)
class RunFacts:
    results: dict[str, Any]
    metrics: Path
    left_out: Path
    warnings: Sequence[str]


def write_report(
    path: Path,
    title: str,
    sets: Sequence[ScoredSet],
    normalizer: Normalizer,
    settings: str,
    run: RunFacts | None = None,
    suspects: Sequence[Suspect] = (),
) -> None:
    """Every value is escaped, so a transcript stays text whatever it holds. `suspects` are worst first."""
    differing = [row for row in suspects if row.reason != "agrees"][: _NUM_WORST if run else _NUM_SUSPECTS]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        title=title,
        sets=[_analyse(scored, normalizer) for scored in sets],
        run=run,
        suspects=[_heard_beside_text(row, normalizer) for row in differing],
        num_audited=len(suspects),
        charts=_charts_of(run.metrics) if run else [],
        left_out=_left_out(run.left_out) if run else {},
        settings=settings,
        most_left_out=_NUM_LEFT_OUT,
        audio_seconds=_AUDIO_SECONDS,
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")


def _analyse(scored: ScoredSet, normalizer: Normalizer) -> dict[str, Any]:
    rows = zip(scored.transcripts, scored.corpus.seconds.tolist(), strict=True)
    differences = [Difference.of(*row, normalizer, scored.score.metric) for row in rows]
    wrong = (index for index, row in enumerate(differences) if row.edits.errors)
    worst = sorted(wrong, key=lambda at: (-differences[at].edits.errors, -differences[at].edits.rate))
    return {
        "name": scored.name,
        "score": scored.score,
        "rate_name": METRIC_NAMES[scored.score.metric],
        "fields": by_field(differences, scored.score.by),
        "durations": by_duration(differences),
        "confusions": confusions(differences).most_common(_NUM_CONFUSIONS),
        "worst": [(differences[at], _playable(scored.corpus[at].source)) for at in worst[:_NUM_WORST]],
    }


def _heard_beside_text(
    suspect: Suspect, normalizer: Normalizer
) -> tuple[Suspect, list[tuple[str, str]], str | None]:
    written, heard = (units(normalizer(text), "mixed_error_rate") for text in (suspect.text, suspect.heard))
    return suspect, side_by_side(written, heard), _playable(suspect.row.source)


def _playable(source: Source) -> str | None:
    """The clip's start as MP3, in base 64. None for features, and for a file that has gone."""
    blocks, length = [], 0
    try:
        with open_clip(source) as clip:
            if not clip.rate:
                return None
            for block in clip.blocks:
                blocks.append(block)
                if (length := length + len(block)) >= _AUDIO_SECONDS * clip.rate:
                    break
    except AudioError:
        return None
    samples = resample(np.concatenate(blocks)[: _AUDIO_SECONDS * clip.rate], clip.rate, _AUDIO_RATE)
    soundfile.write(encoded := io.BytesIO(), samples.clip(-1, 1), _AUDIO_RATE, format="MP3")
    return base64.b64encode(encoded.getvalue()).decode()


def _left_out(file: Path) -> dict[str, list[dict[str, Any]]]:
    by_reason = defaultdict(list)
    for line in file.read_bytes().splitlines() if file.exists() else []:
        row = json.loads(line)
        by_reason[row["reason"]].append(row)
    return by_reason


@dataclass(frozen=True)
class Difference:
    """One utterance. In a pair, an empty side is a word that was missed or added."""

    transcript: Transcript
    seconds: float
    pairs: list[tuple[str, str]]
    edits: Edits

    @classmethod
    def of(cls, row: Transcript, seconds: float, normalizer: Normalizer, metric: Metric) -> "Difference":
        said, heard = (units(normalizer(text), metric) for text in (row.reference, row.hypothesis))
        return cls(row, seconds, side_by_side(said, heard), count_edits(said, heard))


@dataclass(frozen=True)
class Group:
    name: str
    utterances: int
    edits: Edits


def by_field(differences: Sequence[Difference], asked: Iterable[str] = ()) -> dict[str, list[Group]]:
    """Every value of each field, worst first. Unless the field was `asked` for, many numbers are banded."""
    labels = [row.transcript.labels for row in differences]
    names = dict.fromkeys(["speaker", "language", *(name for row in labels for name in row)])
    whole, tables = {"speaker", *(spelling_in(names, name) for name in asked)}, {}
    for name in names:
        values = [as_text(row.get(name)) for row in labels]
        distinct = set(values) - {""}
        are_many = len(distinct) > _FEW_VALUES and name not in whole
        if are_many and all(as_number(value) is not None for value in distinct):
            tables[name] = _by_band(values, differences)
        # A value for nearly every row, such as a sentence's id, groups nothing.
        elif distinct and not (are_many and len(distinct) > 0.9 * sum(map(bool, values))):
            groups = _groups(zip(values, differences, strict=True))
            tables[name] = sorted(groups, key=lambda group: -group.edits.rate)
    return tables


def _by_band(values: Sequence[str], differences: Sequence[Difference]) -> list[Group]:
    """Bands with about as many rows each, in rising order."""
    numbers = np.array(list(map(as_number, values)), float)  # NaN where there is no value.
    edges = np.unique(np.nanquantile(numbers, np.linspace(0, 1, _NUM_BANDS + 1)[1:], method="lower"))
    bands, named = np.searchsorted(edges, numbers), []
    for band in np.unique(bands):
        inside = numbers[bands == band]
        name = f"{inside.min():g} to {inside.max():g}" if band < len(edges) else ""
        named += [(name, differences[row]) for row in np.flatnonzero(bands == band).tolist()]
    return _groups(named)


def by_duration(differences: Sequence[Difference]) -> list[Group]:
    def band(seconds: float) -> str:
        if (index := bisect(_DURATION_EDGES, seconds)) == len(_DURATION_EDGES):
            return f"over {_DURATION_EDGES[-1]} s"
        return f"{(0, *_DURATION_EDGES)[index]} to {_DURATION_EDGES[index]} s"

    return _groups((band(row.seconds), row) for row in sorted(differences, key=lambda row: row.seconds))


def confusions(differences: Sequence[Difference]) -> Counter[tuple[str, str]]:
    return Counter(pair for row in differences for pair in row.pairs if pair[0] != pair[1])


def _groups(named: Iterable[tuple[str, Difference]]) -> list[Group]:
    members = defaultdict(list)
    for name, row in named:
        members[name].append(row.edits)
    return [Group(name, len(edits), sum(edits, Edits())) for name, edits in members.items()]


@dataclass(frozen=True)
class Chart:
    """Places run from 0 to 1, rightwards and upwards. The page draws it as SVG, in its own colours."""

    title: str
    last: str
    points: list[tuple[float, float]]
    x_ticks: Ticks
    y_ticks: Ticks


def _charts_of(metrics: Path) -> list[Chart]:
    rows = list(csv.DictReader(metrics.read_text().splitlines())) if metrics.exists() else []
    charts = []
    is_mixed = any(row.get("dev_mixed_error_rate") not in (None, row.get("dev_wer")) for row in rows)
    for column, title in _CURVES.items():
        if column == ("dev_wer" if is_mixed else "dev_mixed_error_rate"):
            continue
        points = ((float(row["step"]), float(row.get(column) or "nan")) for row in rows)
        if series := [point for point in points if math.isfinite(point[1])]:
            charts.append(_chart(title, np.array(series), float(rows[-1]["step"])))
    return charts


def _chart(title: str, series: np.ndarray, last_step: float) -> Chart:
    last = f"{series[-1, 1]:.3g}" if series[-1, 1] < 1000 else f"{series[-1, 1]:,.0f}"
    parts = np.array_split(series, min(len(series), _MOST_POINTS))
    steps, values = np.array([part.mean(0) for part in parts]).T
    # The first steps can be so far off that the rest would be a flat line. Those points leave the chart.
    top, y_ticks = _axis(min(values.max(), 4 * np.quantile(values, 0.9)) or values.max())
    right, x_ticks = _axis(last_step)
    points = list(zip((steps / right).tolist(), (values / top).clip(max=2).tolist(), strict=True))
    return Chart(title, last, points, x_ticks, y_ticks)


def _axis(highest: float) -> tuple[float, Ticks]:
    """From 0 to a round number, in at most five round steps."""
    highest = highest if highest > 0 else 1.0
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if highest <= 5.000001 * unit * factor)
    count = math.ceil(highest / step - 1e-6)
    return count * step, [(index / count, f"{index * step:,g}") for index in range(count + 1)]
