"""The likeliest label sequences under CTC, each summed over all its alignments."""

from dataclasses import replace

from harken.decoding.beam import beam_search
from harken.decoding.ctc_greedy import ctc_greedy
from harken.decoding.ctc_prefix import CtcPrefixScorer
from harken.decoding.hypothesis import NBest
from harken.sequences import Padded


def ctc_search(log_probs: Padded, beam: int, nbest: int = 1) -> list[NBest]:
    """The blank is the last class. A beam of 1 takes the best class of each frame."""
    blank = log_probs.data.shape[-1] - 1
    if beam == 1:
        return [[hypothesis] for hypothesis in ctc_greedy(log_probs, blank)]
    found = beam_search(CtcPrefixScorer(log_probs), log_probs.lengths.tolist(), blank, beam, nbest)
    # CTC can neither loop nor run on, so whatever it repeats was spoken.
    return [[replace(hypothesis, flags=()) for hypothesis in hypotheses] for hypotheses in found]
