"""The searches by name. Each reads some of a model's heads, and serves every model that has them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from harken.decoding.alignment import with_spans
from harken.decoding.beam import Mixture, RepetitionPenalty, Scorer, beam_search
from harken.decoding.bias import Bias
from harken.decoding.ctc import CtcPrefixScorer, ctc_search, log_likelihoods
from harken.decoding.search import NEEDS, Hypothesis, NBest, Search
from harken.decoding.transducer import TransducerOutput, transducer_search
from harken.errors import HarkenError
from harken.registry import Table
from harken.sequences import Padded

_BIAS_OPTIONS = "lm", "lm_weight", "word_bonus", "hotwords", "hotword_weight"
_EVEN_SHARE = 0.5


class CtcOutput(NamedTuple):
    """What the head named `ctc` gives for a batch."""

    log_probs: Padded
    pieces: Sequence[str]


class DecoderOutput(NamedTuple):
    """What the head named `decoder` gives for a batch. `beam_search` explains the fields."""

    start_scorer: Callable[[], Scorer]
    caps: Sequence[int]
    end: int
    per_token: bool = False


class Method(NamedTuple):
    run: Callable[..., list[NBest]]
    """It gets the `Search`, and then the output of each head."""
    heads: tuple[str, ...]
    options: tuple[str, ...] = ()
    """Those that it reads, beside `beam` and `nbest`."""


def _joint(search: Search, ctc: CtcOutput, decoder: DecoderOutput) -> list[NBest]:
    weight = search.ctc_weight or 0.0
    both = Mixture((weight, CtcPrefixScorer(ctc.log_probs)), (1 - weight, decoder.start_scorer()))
    return beam_search(both, decoder.caps, decoder.end, search.beam or 1, search.nbest)


def _rescore(
    search: Search, ctc: CtcOutput, rescorer: Callable[[list[NBest]], list[list[float]]]
) -> list[NBest]:
    lists, weight = _ctc(search.model_copy(update={"nbest": search.beam}), ctc), search.ctc_weight or 0.0
    ranked = []
    for found, scores in zip(lists, rescorer(lists), strict=True):
        pairs = zip(found, scores, strict=True)
        mixed = [Hypothesis(text.tokens, weight * text.score + (1 - weight) * score) for text, score in pairs]
        ranked.append(sorted(mixed, key=lambda hypothesis: -hypothesis.score)[: search.nbest])
    return ranked


def _transducer_ctc(search: Search, transducer: TransducerOutput, ctc: CtcOutput) -> list[NBest]:
    """CTC ranks the transducer's beam again. It has no predictor that could overrule the audio."""
    lists = transducer_search(search.model_copy(update={"nbest": search.beam}), transducer)
    weight = _EVEN_SHARE if search.ctc_weight is None else search.ctc_weight
    bias, ranked = Bias(search, ctc.pieces) if search.is_biased else None, []
    for found, log_probs in zip(lists, ctc.log_probs.rows(), strict=True):
        mixed = []
        for text, score in zip(
            found, log_likelihoods(log_probs, [text.tokens for text in found]), strict=True
        ):
            score += bias.total(text.tokens) if bias else 0.0  # So that the bias keeps its whole weight.
            mixed.append(replace(text, score=weight * score + (1 - weight) * text.score))
        ranked.append(sorted(mixed, key=lambda hypothesis: -hypothesis.score)[: search.nbest])
    return ranked


def _attention(search: Search, decoder: DecoderOutput) -> list[NBest]:
    scorer, beam = decoder.start_scorer(), search.beam or 1
    if search.repetition_penalty:
        scorer = RepetitionPenalty(scorer, search.repetition_penalty)
    return beam_search(
        scorer, decoder.caps, decoder.end, beam, search.nbest, decoder.per_token, search.length_penalty
    )


def _ctc(search: Search, ctc: CtcOutput) -> list[NBest]:
    return ctc_search(ctc.log_probs, search, ctc.pieces)


SEARCHES: Table[Method] = Table("search method")
"""Unless one is named, a model uses the first that fits it and the options."""
SEARCHES.add("joint", Method(_joint, ("ctc", "decoder"), ("ctc_weight",)))
SEARCHES.add("rescore", Method(_rescore, ("ctc", "rescorer"), ("ctc_weight", *_BIAS_OPTIONS)))
SEARCHES.add("attention", Method(_attention, ("decoder",), ("length_penalty", "repetition_penalty")))
SEARCHES.add(
    "transducer", Method(transducer_search, ("transducer",), ("timestamps", "chunk_ms", *_BIAS_OPTIONS))
)
SEARCHES.add(
    "transducer_ctc",
    Method(_transducer_ctc, ("transducer", "ctc"), ("timestamps", "ctc_weight", *_BIAS_OPTIONS)),
)
SEARCHES.add("ctc", Method(_ctc, ("ctc",), ("chunk_ms", *_BIAS_OPTIONS)))


def run_search(search: Search, outputs: Mapping[str, Any]) -> list[NBest]:
    """`search` is a completed one, and `outputs` are by head."""
    method = SEARCHES.kinds()[search.method or ""]
    lists = method.run(search, *(outputs[head] for head in method.heads))
    lacks_times = search.timestamps and "timestamps" not in method.options
    return with_spans(lists, outputs["ctc"].log_probs) if lacks_times else lists


def complete_search(
    asked: Search, defaults: Search, heads: Collection[str], options: Collection[str]
) -> Search:
    """Settle the method for a model with these `heads` and `options`. Refuse what it would have to ignore."""
    methods = {name: method for name, method in SEARCHES.kinds().items() if set(method.heads) <= set(heads)}
    search = asked.over(defaults)
    if search.method not in (None, *methods):
        raise HarkenError(f"This model has no '{search.method}' search. Choose from: {', '.join(methods)}.")
    general = {"method", "beam", "nbest", *options, *(["timestamps"] if "ctc" in heads else [])}

    def ignored(name: str, given: Search) -> list[str]:
        in_use = {option for option, value in given.chosen.items() if value is not False and value != ()}
        return sorted(in_use - general - set(methods[name].options))

    def misfit(name: str) -> tuple[int, bool, int]:
        return len(ignored(name, asked)), name != search.method, len(ignored(name, search))

    name = asked.method or min(methods, key=misfit)
    for option in ignored(name, asked):
        if fitting := [other for other in methods if option in methods[other].options]:
            raise HarkenError(f"The '{name}' search has no {option}. Leave it out, or choose '{fitting[0]}'.")
        why = ", which has no CTC head" if option in ("timestamps", *_BIAS_OPTIONS) else ""
        raise HarkenError(f"The search setting '{option}' means nothing to this model{why}. Leave it out.")
    for option, needs in NEEDS.items():
        if option in asked.chosen and not getattr(search, needs):
            raise HarkenError(f"The search setting '{option}' needs '{needs}'. Add that, or leave it out.")
    if search.nbest > (search.beam or 1):
        raise HarkenError(f"A beam of {search.beam} cannot give the {search.nbest} best. Widen the beam.")
    used = search.model_dump(exclude_unset=True, exclude=set(ignored(name, search)))
    return Search.parse(used | {"method": name})
