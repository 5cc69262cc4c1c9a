"""Ranks a corpus's rows by how badly their text and their audio disagree, as a model hears it."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from harken import ranks
from harken.console import progress_bar
from harken.data.audit.suspects import Suspect
from harken.data.corpus import Corpus
from harken.data.loading.clips import Clips
from harken.errors import HarkenError
from harken.files import require_safe_output
from harken.inference.evaluation import normalizer_for, read_or_empty
from harken.inference.recognizer import BATCH_SECONDS, Recognizer
from harken.report import write_report
from harken.text.normalizers import Normalizer
from harken.text.writing import split_units

log = logging.getLogger(__name__)


def audit_labels(
    recognizer: Recognizer, corpora: Sequence[Corpus], normalizer: str, page: Path | None
) -> list[Suspect]:
    """What `harken check --model` adds."""
    if not corpora:
        return []
    corpus = Corpus.concat(corpora)
    if page:
        if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
            raise HarkenError(f"{page} is no name for a page. Give a file, such as suspects.html.")
        require_safe_output(page, corpus.column("file").unique().to_pylist())
    normalize = normalizer_for(recognizer, corpus, Normalizer.named(normalizer, None))
    suspects = find_suspects(recognizer, Clips(corpus, recognizer.input_format), normalize, BATCH_SECONDS)
    if page:
        write_report(page, "Label audit", [], normalize, f"model: {recognizer.name}", suspects=suspects)
    return suspects


def find_suspects(
    recognizer: Recognizer,
    clips: Clips,
    normalizer: Normalizer,
    batch_seconds: float,
    show_bar: bool = True,
    must_stop: Callable[[], bool] = lambda: False,
) -> list[Suspect]:
    """Every row until it `must_stop`, worst first. Ranks share the work, and each gets the whole result."""
    (rank, num_ranks), corpus = ranks.position(), clips.corpus
    if recognizer.model.has_word_times:  # They come with each word's confidence.
        recognizer = recognizer.with_options(timestamps=True)
    recognizer.model.require_languages(corpus.languages, recognizer.search)
    rows = clips.longest_first()[rank::num_ranks].tolist()
    own, faults, suspects = corpus.select(rows), dict[int, str](), []
    languages, prompts = (own.column(name).to_pylist() for name in ("language", "prompt"))
    results = recognizer.stream(read_or_empty(clips, rows, faults), batch_seconds, languages, prompts)
    with progress_bar("Comparing text and audio", len(rows), show=show_bar and not rank) as advance:
        for number, row, result in zip(rows, own, results, strict=True):
            if number in faults:
                log.warning(f"{row.place} is not audited: {faults[number]}")
            else:
                # A model that has learnt a wrong label by heart is still less sure of it.
                least = min((word.confidence for word in result.words), default=result.confidence or 1.0)
                words = split_units(normalizer(row.text)), split_units(normalizer(result.text))
                suspects.append(Suspect.of(row, result.text, words, 1 - least))
            advance(1)
            if must_stop():
                break
    return sorted(ranks.gather(suspects), key=lambda suspect: (-suspect.score, suspect.file, suspect.line))
