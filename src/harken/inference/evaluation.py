"""Decodes a corpus for scoring: in validation, the test after training, `evaluate` and `tune`."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from os import PathLike
from pathlib import Path

import numpy as np
import torch
import yaml

from harken import ranks
from harken.audio.reading import AudioError
from harken.console import progress_bar
from harken.data.corpus import Corpus
from harken.data.loading.clips import Clips
from harken.decoding.ctc import ctc_search
from harken.files import replacing, require_safe_output
from harken.inference.model_folder import read_normalizer
from harken.inference.recognizer import Recognizer
from harken.report import ScoredSet, write_report
from harken.scoring import Score, Transcript, score, write_transcripts
from harken.sequences import Padded
from harken.text.normalizers import Normalizer

log = logging.getLogger(__name__)

MISSING = "missing"

Weights = tuple[float, float]
_STEPS: tuple[Weights, ...] = (0.3, 1.5), (0.15, 0.75)


def normalizer_for(recognizer: Recognizer, corpus: Corpus, asked: Normalizer) -> Normalizer:
    normalizer = asked.suited_to(read_normalizer(recognizer.name), corpus.texts())
    normalizer.report_tags(corpus.texts())
    return normalizer


def decode_corpus(
    recognizer: Recognizer, clips: Clips, batch_seconds: float, show_bar: bool = False
) -> list[Transcript]:
    """A transcript for every row, in order. Ranks share the work, and each gets the whole result.

    A clip that can no longer be read gets an empty hypothesis, and the flag `missing`.
    """
    corpus = clips.corpus
    rank, num_ranks = ranks.position()
    rows = clips.longest_first()[rank::num_ranks].tolist()
    recognizer.model.require_languages(corpus.languages, recognizer.search)
    languages, prompts = (corpus.select(rows).column(name).to_pylist() for name in ("language", "prompt"))
    faults: dict[int, str] = {}
    stream = recognizer.stream(read_or_empty(clips, rows, faults), batch_seconds, languages, prompts)
    results = {}
    with progress_bar("Decoding", len(rows), show=show_bar and not rank) as advance:
        for row, result in zip(rows, stream, strict=True):
            results[row] = ("", (MISSING,)) if row in faults else (result.text, result.flags)
            advance(1)
    results = dict(ranks.gather(list(results.items())))
    if lines := ranks.gather([f"\n  {corpus[row].id}: {fault}" for row, fault in faults.items()]):
        log.warning(
            f"Clips that can no longer be read count as missing ({len(lines):,}):{''.join(lines[:5])}"
        )
    return [Transcript.of(row, *results[index]) for index, row in enumerate(corpus)]


def read_or_empty(clips: Clips, rows: Iterable[int], faults: dict[int, str]) -> Iterator[np.ndarray]:
    for row in rows:
        try:
            yield clips.read(row)
        except AudioError as error:
            faults[row] = str(error)
            yield clips.input_format.silence(0)


def prepare_folder(folder: Path, files_read: Sequence[str | PathLike[str] | None]) -> None:
    """Fail now, if `write_evaluation` would, and not after decoding."""
    for name in ("hypotheses.jsonl", "score.json", "report.html"):
        require_safe_output(folder / name, files_read)
    folder.mkdir(parents=True, exist_ok=True)


def write_evaluation(folder: Path, recognizer: Recognizer, scored: ScoredSet, normalizer: Normalizer) -> None:
    write_transcripts(folder / "hypotheses.jsonl", scored.transcripts)
    with replacing(folder / "score.json") as draft:
        draft.write_text(json.dumps(scored.score.as_dict(), indent=2) + "\n")
    settings = yaml.safe_dump({"model": recognizer.name, "search": recognizer.search.model_dump(mode="json")})
    write_report(folder / "report.html", recognizer.name, [scored], normalizer, settings)


def tune_lm(
    recognizer: Recognizer, clips: Clips, normalizer: Normalizer, batch_seconds: float
) -> tuple[Weights, Score]:
    """Walk downhill from the recognizer's own weights, in long steps and then in short ones."""
    frames = None
    if recognizer.model.ctc_alone:  # Then the model need hear each clip only once.
        audio, rate = map(clips.read, range(len(clips.corpus))), recognizer.input_format.sample_rate
        with progress_bar("Running the model", None):
            rows = recognizer.log_probs(audio, sample_rate=rate, batch_seconds=batch_seconds)
        frames = [Padded.from_rows([torch.from_numpy(row)]) for row in rows]

    @cache
    def score_at(weights: Weights) -> Score:
        weighted = recognizer.with_options(lm_weight=weights[0], word_bonus=weights[1])
        search, tokenizer = weighted.search, weighted.tokenizer
        if frames is None:
            transcripts = decode_corpus(weighted, clips, batch_seconds)
        else:
            found = (ctc_search(row, search, tokenizer.pieces)[0][0] for row in frames)
            transcripts = [
                Transcript(row.id, row.text, tokenizer.decode(best.tokens), row.speaker)
                for row, best in zip(clips.corpus, found, strict=True)
            ]
        result = score(transcripts, normalizer)
        log.info(f"Weight {weights[0]:g}, bonus {weights[1]:g}: {result.mixed_error_rate:.2f}%")
        return result

    def downhill(point: Weights, across: float, up: float) -> Weights | None:
        # A heavier model needs a larger bonus, so the valley runs along the diagonal.
        moves = [(across, up), (-across, -up), (across, 0), (-across, 0), (0, up), (0, -up)]
        nearby = ((max(0.0, round(point[0] + a, 2)), round(point[1] + b, 2)) for a, b in moves)
        rate = score_at(point).mixed_error_rate
        return next((other for other in nearby if score_at(other).mixed_error_rate < rate), None)

    best = recognizer.search.lm_weight, recognizer.search.word_bonus
    for step in _STEPS:
        while better := downhill(best, *step):
            best = better
    return best, score_at(best)
