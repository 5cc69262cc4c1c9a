"""The scores of a run's dev or test sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from harken.config.experiment import ValidationSpec
from harken.data.loading.clips import Clips
from harken.inference.evaluation import MISSING, decode_corpus
from harken.inference.model_folder import SavedModel
from harken.inference.recognizer import Recognizer
from harken.report import ScoredSet
from harken.scoring import Score, Transcript, score
from harken.text.normalizers import Normalizer


@dataclass(frozen=True)
class Evaluation:
    """Named sets, each scored alone and all together."""

    sets: list[ScoredSet]
    total: Score

    @classmethod
    def of(
        cls,
        saved: SavedModel,
        sets: Mapping[str, Clips],
        spec: ValidationSpec,
        batch_seconds: float,
        show_bar: bool = False,
    ) -> Self:
        """Decodes as `harken evaluate` does, so that the two agree."""
        recognizer, training = Recognizer(saved.model, saved.tokenizer, spec.search), saved.model.training
        saved.model.eval()
        scored = []
        for name, clips in sets.items():
            transcripts = decode_corpus(recognizer, clips, batch_seconds, show_bar)
            scored.append(ScoredSet(name, clips.corpus, transcripts, score(transcripts, spec.normalizer)))
        saved.model.train(training)
        if len(scored) == 1:
            return cls(scored, scored[0].score)
        return cls(scored, score([row for part in scored for row in part.transcripts], spec.normalizer))

    @property
    def transcripts(self) -> list[Transcript]:
        return [row for part in self.sets for row in part.transcripts]

    @property
    def hypotheses(self) -> list[str | None]:
        """None for a clip that could not be read."""
        return [None if MISSING in row.flags else row.hypothesis for row in self.transcripts]

    def rates_beside(self, others: Sequence[str | None], normalizer: Normalizer) -> tuple[float, float]:
        """Its own error rate and that of other hypotheses, on the clips that both have heard."""
        ours, theirs = [], []
        for row, other in zip(self.transcripts, others, strict=True):
            if MISSING not in row.flags and other is not None:
                ours.append(row)
                theirs.append(replace(row, hypothesis=other))
        if not ours:
            return 0.0, 0.0
        return score(ours, normalizer).mixed_error_rate, score(theirs, normalizer).mixed_error_rate

    def as_dict(self) -> dict[str, Any]:
        return self.total.as_dict() | {"sets": {part.name: part.score.as_dict() for part in self.sets}}

    def metrics(self, split: str) -> dict[str, float]:
        """Such as `dev_wer`, and `dev_wer/NAME` for each of several sets."""
        rates = {f"{split}_{rate}": getattr(self.total, rate) for rate in ("wer", "cer", "mixed_error_rate")}
        by_set = {f"{split}_wer/{part.name}": part.score.wer for part in self.sets}
        return rates | by_set if len(by_set) > 1 else rates
