"""The likeliest label sequences under CTC, by the cheapest search that the settings allow."""

from collections.abc import Sequence
from dataclasses import replace

from harken.decoding.alignment import with_spans
from harken.decoding.beam import beam_search
from harken.decoding.bias import Bias
from harken.decoding.ctc_biased import biased_search
from harken.decoding.ctc_greedy import ctc_greedy
from harken.decoding.ctc_prefix import CtcPrefixScorer
from harken.decoding.hypothesis import NBest
from harken.decoding.search import Search
from harken.sequences import Padded


def decode_ctc(log_probs: Padded, search: Search, pieces: Sequence[str]) -> list[NBest]:
    lists = ctc_search(log_probs, search, pieces)
    return with_spans(lists, log_probs) if search.timestamps else lists


def ctc_search(log_probs: Padded, search: Search, pieces: Sequence[str]) -> list[NBest]:
    """The blank is the last class, after the `pieces`. A beam of 1 takes the best class of each frame."""
    blank, beam = log_probs.data.shape[-1] - 1, search.beam or 1
    if search.is_biased:
        bias = Bias(search, pieces)
        return [biased_search(row.numpy(), bias, beam, search.nbest) for row in log_probs.to("cpu").rows()]
    if beam == 1:
        return [[hypothesis] for hypothesis in ctc_greedy(log_probs, blank)]
    found = beam_search(CtcPrefixScorer(log_probs), log_probs.lengths.tolist(), blank, beam, search.nbest)
    # CTC can neither loop nor run on, so whatever it repeats was spoken.
    return [[replace(hypothesis, flags=()) for hypothesis in hypotheses] for hypotheses in found]
