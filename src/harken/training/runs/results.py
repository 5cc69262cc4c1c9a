"""What a finished run leaves: its transcripts, its report and `results.json`."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harken.audio.source import Source
from harken.config.experiment import Experiment
from harken.data.audit.suspects import Suspect
from harken.inference.evaluation import MISSING
from harken.inference.recognizer import Recognizer
from harken.report import RunFacts, write_report
from harken.scoring import score, write_transcripts
from harken.training.evaluation import Evaluation
from harken.training.runs.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever a model's path is wanted."""

    path: Path
    results: dict[str, Any] = field(repr=False)
    """`results.json`. It is empty on every rank but the first."""
    example: Source = field(repr=False)
    """Audio that training never heard."""

    def load(self, device: str = "auto", **search: Any) -> Recognizer:
        """The model that was best on dev, with the arguments of `harken.load`."""
        return Recognizer.load(self.path, device, **search)

    def __fspath__(self) -> str:
        return str(self.path)


def write_results(
    folder: RunFolder,
    experiment: Experiment,
    results: dict[str, Any],
    dev: Evaluation | None,
    test: Evaluation | None,
    warnings: list[str],
    suspects: list[Suspect],
) -> None:
    scored = []
    for split, evaluation in (("dev", dev), ("test", test)):
        results[split] = evaluation and evaluation.as_dict()
        if evaluation and (by := experiment.validation.by):
            results[split] |= score(evaluation.transcripts, experiment.validation.normalizer, by).as_dict()
        for part in evaluation.sets if evaluation else ():
            log.info(f"{split:<6}{part.name}: {part.score}")
            if before := (results[f"untouched_{split}"] or {"sets": {}})["sets"].get(part.name):
                log.info(f"{'':<6}untouched: WER {before['wer']:.2f}%, CER {before['cer']:.2f}%")
            write_transcripts(folder.hypotheses / f"{split}-{part.name}.jsonl", part.transcripts)
            scored.append(replace(part, name=f"{split}: {part.name}"))
            if lost := [row.id for row in part.transcripts if MISSING in row.flags]:
                warnings.append(
                    f"{len(lost):,} of the {split} clips, such as '{lost[0]}', could no longer be read, and "
                    "their words count as errors. Restore them, and score the model with `harken evaluate`."
                )
                log.warning(warnings[-1])
    title, settings = f"{experiment.recipe} on {experiment.data.name}", folder.config.read_text("utf-8")
    facts = RunFacts(results, folder.metrics, folder.left_out, warnings)
    write_report(
        folder.report, title, scored[::-1], experiment.validation.normalizer, settings, facts, suspects
    )
    folder.list_suspects(suspects)
    folder.write_results(results)  # Last, since it marks the run as finished.
