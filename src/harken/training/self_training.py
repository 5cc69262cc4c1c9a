"""The model labels a batch for itself, as in momentum pseudo-labelling (Higuchi and others, 2021).

It hears the clips without masks or dropout, and then learns to say the same with them.
"""

import statistics

import torch

from harken.batch import Batch
from harken.decoding.search import Hypothesis, Search
from harken.models import Model
from harken.nn.weights import decoding_precision
from harken.sequences import Padded


@torch.no_grad()
def self_labelled(model: Model, batch: Batch, min_confidence: float) -> Batch | None:
    """The rows that the model is sure enough of, with its own text as their targets."""
    search = model.complete(Search(beam=1, timestamps=model.has_word_times))
    with decoding_precision(model):
        found = model.search_with_prompts(batch.inputs, search, batch.languages, batch.prompts)
    targets = {
        row: torch.tensor(best.tokens)
        for row, ((best, *_), length) in enumerate(zip(found, batch.inputs.lengths.tolist(), strict=True))
        if best.tokens
        and not best.flags
        and _confidence(best) >= min_confidence
        and not model.reject_reason(length, best.tokens)
    }
    return batch.relabelled(list(targets), Padded.from_rows(list(targets.values()))) if targets else None


def _confidence(best: Hypothesis) -> float:
    if best.spans:
        return statistics.fmean(span.probability for span in best.spans)
    return 1.0 if best.confidence is None else best.confidence
