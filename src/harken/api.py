"""What a program calls, and the commands too. A result has the fields that its command's `--json` prints.

Each function imports what it needs, so that `import harken` and `harken --help` do not load torch.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harken.errors import HarkenError
from harken.extras import imports_without_gc
from harken.files import expand_home

if TYPE_CHECKING:
    from lightning import Callback
    from lightning.pytorch.loggers import Logger

    from harken.config.composition import Overrides
    from harken.config.resolution import Recipe
    from harken.data.audit.report import Report
    from harken.data.memory import Data
    from harken.data.reading import ReadOptions
    from harken.inference.aligning import Alignment
    from harken.inference.recognizer import Recognizer
    from harken.scoring import Score
    from harken.training.datamodule import SpeechData
    from harken.training.module import SpeechModule
    from harken.training.runs.results import Run

    Corpora = Data | Sequence[Data] | dict[str, Data]
    """One corpus, a list of them, or several by name."""

StrPath = str | PathLike[str]


def train(
    recipe: str,
    train: Corpora | None = None,
    dev: Corpora | None = None,
    test: Corpora | None = None,
    run_dir: StrPath | None = None,
    overrides: Overrides | None = None,
    callbacks: Sequence[Callback] = (),
    logger: Logger | Sequence[Logger] | None = None,
    *,
    config_dir: StrPath | None = None,
) -> Run:
    """Train a recipe to its end, and score it. The same call resumes an unfinished run.

    `overrides` changes any setting, as in `{"trainer.max_steps": 200}`. `callbacks` and `logger` are
    Lightning's, and join Harken's own. `config_dir` is a folder with recipes of your own.
    """
    started = time.monotonic()
    with imports_without_gc():
        from harken.training import trainer

    composed = _compose(recipe, overrides, config_dir, run_dir, train=train, dev=dev, test=test)
    return trainer.train(composed, _listed(callbacks), _listed(logger), started)


def build(
    recipe: str,
    train: Corpora | None = None,
    dev: Corpora | None = None,
    test: Corpora | None = None,
    overrides: Overrides | None = None,
    *,
    config_dir: StrPath | None = None,
) -> tuple[SpeechModule, SpeechData]:
    """A recipe's Lightning module and datamodule, for a Trainer of your own.

    The schedule stretches to that Trainer's length. `module.save(folder)` writes a model folder.
    """
    from harken.training import trainer

    return trainer.build(_compose(recipe, overrides, config_dir, None, train=train, dev=dev, test=test))


def load(model: StrPath, device: str = "auto", **search: Any) -> Recognizer:
    """Open a model folder, a run folder, or a CTC or Whisper model from the Hugging Face hub.

    `device` is `auto`, `cpu`, `cuda` or `cuda:N`. `search` takes decoding options, such as `beam=4`, which
    become the defaults of every call.
    """
    from harken.inference.recognizer import Recognizer

    return Recognizer.load(model, device, **search)


def evaluate(
    model: StrPath | Recognizer,
    data: Data,
    *,
    by: str | Sequence[str] = (),
    out: StrPath | None = None,
    normalizer: str = "default",
    replacements: StrPath | None = None,
    where: str | Sequence[str] = (),
    limit: int | None = None,
    tier: str | Sequence[str] = (),
    segment_seconds: float = 20.0,
    remap: Sequence[str] = (),
    allow_commands: bool = False,
    batch_seconds: float = 120.0,
    device: str = "auto",
    **search: Any,
) -> Score:
    """Decode every row of a corpus and score the result, also for each value of the fields `by`.

    `out` is a folder for the transcripts, the score and a report. `search` is as for `load`. Here and in
    `check` and `align`, `where` has conditions such as `"duration < 10"`, and `limit` takes the first rows.
    """
    from harken.data.loading.clips import Clips
    from harken.data.memory import as_path
    from harken.data.sets import read_test_set
    from harken.inference.evaluation import decode_corpus, normalizer_for, prepare_folder, write_evaluation
    from harken.inference.latency import with_latency
    from harken.report import ScoredSet
    from harken.scoring import group_fields, score
    from harken.text.normalizers import Normalizer

    out, replacements = _optional_path(out), _optional_path(replacements)
    normalize = Normalizer.named(normalizer, replacements)
    options = _read_options(where, limit, tier, segment_seconds, remap, allow_commands)
    corpus = read_test_set(path := as_path(data), options)
    fields = group_fields(by, corpus.field_counts)
    recognizer = _recognizer(model, device, **search)
    if out:
        manifests = corpus.column("file").unique().to_pylist()
        prepare_folder(out, [path, *manifests, *recognizer.files, replacements])
    clips = Clips(corpus, recognizer.input_format)
    transcripts = decode_corpus(recognizer, clips, batch_seconds, show_bar=True)
    normalize = normalizer_for(recognizer, corpus, normalize)
    result = score(transcripts, normalize, fields)
    if recognizer.search.chunk_ms:
        result = with_latency(result, recognizer, clips)
    if out:
        scored = ScoredSet(path.absolute().name, corpus, transcripts, result)
        write_evaluation(out, recognizer, scored, normalize)
    return result


def check(
    data: Data,
    *more_data: Data,
    recipe: str | None = None,
    overrides: Overrides = (),
    config_dir: StrPath | None = None,
    quick: bool = False,
    model: StrPath | Recognizer | None = None,
    out: StrPath | None = None,
    normalizer: str = "default",
    device: str = "auto",
    where: str | Sequence[str] = (),
    limit: int | None = None,
    tier: str | Sequence[str] = (),
    segment_seconds: float = 20.0,
    remap: Sequence[str] = (),
    allow_commands: bool = False,
) -> Report:
    """Find every unusable row of some corpora, and what they share.

    With a `recipe`, also the rows that its model cannot learn from. `quick` reads only the audio's headers.
    With a `model`, `suspects` ranks the rows by how badly text and audio disagree, and `out` names a page on
    which to hear the worst.
    """
    from harken.data.audit.report import Report, audit_sets
    from harken.data.memory import as_path

    paths = [as_path(corpus) for corpus in (data, *more_data)]
    options = _read_options(where, limit, tier, segment_seconds, remap, allow_commands)
    if model is None and (out or normalizer != "default" or device != "auto"):
        raise HarkenError(
            "out, normalizer and device are for a model's audit. Name a model, or leave them out."
        )
    if model is not None and quick:
        raise HarkenError("A model must hear all the audio. Leave out quick.")
    if overrides and not recipe:
        raise HarkenError("Overrides need a recipe. Name one, or leave them out.")
    recognizer = None if model is None else _recognizer(model, device)
    if recipe:
        from harken.training.recipe_check import check_for_recipe

        folder = Path(config_dir) if config_dir else None
        report = check_for_recipe(paths, options, quick, recipe, overrides, folder)
    else:
        report = Report(audit_sets(paths, options, quick), {})
    if recognizer:
        from harken.inference.auditing import audit_labels

        report.suspects = audit_labels(recognizer, report.corpora, normalizer, _optional_path(out))
    return report


def align(
    model: StrPath | Recognizer,
    data: Data,
    *,
    segments: StrPath | None = None,
    max_seconds: float = 20.0,
    on_row: Callable[[Alignment], None] | None = None,
    where: str | Sequence[str] = (),
    limit: int | None = None,
    tier: str | Sequence[str] = (),
    segment_seconds: float = 20.0,
    remap: Sequence[str] = (),
    allow_commands: bool = False,
    batch_seconds: float = 120.0,
    device: str = "auto",
) -> list[Alignment]:
    """Word times for each row's transcript. A row that fails has an `error`, and does not stop the others.

    `segments` is a manifest to write, of training segments up to `max_seconds` long. `on_row` is called
    with each result as soon as it is known.
    """
    from harken.data import discovery
    from harken.data.memory import as_path
    from harken.inference.aligning import aligner_for

    options = _read_options(where, limit, tier, segment_seconds, remap, allow_commands)
    reading = discovery.read(as_path(data), options)
    aligner = aligner_for(_recognizer(model, device, timestamps=True), batch_seconds)
    return aligner.align_rows(reading, _optional_path(segments), max_seconds, on_row)


def _compose(
    recipe: str,
    overrides: Overrides | None,
    config_dir: StrPath | None,
    run_dir: StrPath | None,
    **splits: Corpora | None,
) -> Recipe:
    """The arguments become overrides, so Python and the command line resolve a recipe alike."""
    from harken.config.composition import as_overrides, compose_recipe

    given = {f"data.{split}": _as_paths(data, split) for split, data in splits.items() if data is not None}
    if run_dir is not None:
        given["run_dir"] = run_dir
    words = [f"recipe={recipe}", *as_overrides(overrides or ()), *as_overrides(given)]
    return compose_recipe(words, Path(config_dir) if config_dir else None)


def _as_paths(data: Any, name: str) -> Any:
    from harken.data.memory import as_path

    if type(data) is dict and "text" not in data:
        return {key: as_path(each, key) for key, each in data.items()}
    if isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping):
        return [as_path(each, f"{name}{number}") for number, each in enumerate(data, 1)]
    return as_path(data, name)


def _read_options(*values: Any) -> ReadOptions:
    from harken.data.reading import ReadOptions

    names = "where", "limit", "tier", "segment_seconds", "remap", "allow_commands"
    return ReadOptions.parse(dict(zip(names, values, strict=True)))


def _optional_path(given: StrPath | None) -> Path | None:
    """No shell has expanded a `~` that comes from Python."""
    return expand_home(given) if given else None


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Sequence) else [given] if given else []


def _recognizer(model: StrPath | Recognizer, device: str, **search: Any) -> Recognizer:
    if isinstance(model, str | PathLike):
        return load(model, device, **search)
    if device != "auto":
        raise HarkenError(f"A recognizer stays where it was loaded. Give device={device!r} to harken.load.")
    return model.with_options(**search)
