"""What `auto` means. Each rule follows the training data, and never the clock or the hardware."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from harken.config.settings import Settings, lookup, merge
from harken.console import progress_bar
from harken.data.corpus import Corpus
from harken.nn.features import FeaturesSpec
from harken.spec import Spec

_Anchors = Annotated[tuple[tuple[PositiveFloat, PositiveFloat], ...], Field(min_length=1)]

RULES_KEYS = "auto", "pace"
"""Both name the block of rules."""

_SIZES_BY_HOURS = {"tiny": 12, "small": 60, "medium": 1000, "large": math.inf}
_CLOSED_MOST_WORDS = 500
_CLOSED_NOVELTY = 0.02
_ENGLISH = re.compile(r"en(g|glish)?([-_ ]|$)", re.IGNORECASE)
_LOANWORD_SHARE = 0.02


@dataclass(frozen=True)
class CorpusFacts:
    """The defaults describe a made-up corpus, on which settings can be checked before any data is read."""

    hours: float = 1.0
    num_characters: int = 30
    closed_words: tuple[str, ...] | None = None
    """The words, if the corpus keeps to a short list of them, as commands and digits do."""
    top_word_rate: float = 4.0
    """Words a second in all but the fastest hundredth of the utterances."""
    feature_dim: int | None = None
    feature_rate: int = 100
    adapting: bool = False
    """Whether the model can write this corpus's text before any training."""
    may_be_english: bool = True
    """Whether no row names another language, and nearly every word keeps to English letters."""

    @classmethod
    @progress_bar("Counting words and characters", None)
    def of(cls, corpus: Corpus, normalize: Callable[[str], str]) -> Self:
        characters: set[str] = set()
        words: Counter[str] = Counter()
        word_counts = np.empty(len(corpus))
        for row, text in enumerate(map(normalize, corpus.texts())):
            characters.update(text)
            word_counts[row] = len(split := text.split())
            if len(words) <= _CLOSED_MOST_WORDS:
                words.update(split)
        # By Good and Turing, the share of words seen once is the chance that the next word is a new one.
        novelty = sum(count == 1 for count in words.values()) / max(1, words.total())
        closed = len(words) <= _CLOSED_MOST_WORDS and novelty < _CLOSED_NOVELTY
        num_foreign = sum(any(letter.isalpha() and not letter.isascii() for letter in word) for word in words)
        names_another = any(name and not _ENGLISH.match(name) for name in corpus.languages)
        return cls(
            hours=float(corpus.seconds.sum()) / 3600,
            num_characters=len(characters | {" "}),
            closed_words=tuple(words) if closed else None,
            top_word_rate=float(np.quantile(word_counts / corpus.seconds, 0.99)),
            feature_dim=corpus.feature_dim,
            feature_rate=max(1, round(float(np.median(corpus.num_samples / corpus.seconds)))),
            may_be_english=not names_another and num_foreign <= _LOANWORD_SHARE * len(words),
        )


def size(facts: CorpusFacts) -> str:
    return next(name for name, limit in _SIZES_BY_HOURS.items() if facts.hours < limit)


class Rules(Spec):
    """A recipe's `auto` block: pairs of hours of speech and a value, to interpolate between."""

    batch_seconds: _Anchors
    epochs: _Anchors
    min_steps: PositiveInt

    @classmethod
    def of(cls, settings: Settings, facts: CorpusFacts) -> Self:
        rules = merge(*(settings.get(key) or {} for key in RULES_KEYS))
        adapting = rules.pop("adapting", None) or {}
        return cls.parse(rules | adapting if facts.adapting else rules, "auto")


def fill(settings: Settings, facts: CorpusFacts) -> Settings:
    """The same settings, with a value in place of each `auto` that could change the result."""

    def choose(path: str, value: Any) -> Settings:
        for key in reversed(path.split(".")):
            value = {key: value}
        return merge(settings, value)

    rules, auto_tokenizer = Rules.of(settings, facts), lookup(settings, "tokenizer") == {"kind": "auto"}
    streaming = bool(lookup(settings, "encoder.streaming"))
    if lookup(settings, "tokenizer.kind") == "auto":
        settings = choose("tokenizer", tokenizer(facts) if auto_tokenizer else {"kind": "bpe"})
    if lookup(settings, "encoder.features.kind") == "auto":
        given = {key: value for key, value in lookup(settings, "encoder.features").items() if key != "kind"}
        settings = choose("encoder.features", features(facts, streaming) | given)
    if lookup(settings, "encoder.subsampling.factor") == "auto":
        spec = FeaturesSpec.parse(lookup(settings, "encoder.features") or {}, "encoder.features")
        factor = subsampling_factor(facts, spec.frames_per_second, auto_tokenizer)
        settings = choose("encoder.subsampling.factor", factor)
    if lookup(settings, "model.loss") == "auto":  # Commands and digits leave a transducer little to prune.
        settings = choose("model.loss", "pruned" if facts.closed_words is None else "exact")
    # sherpa-onnx's transducer search takes a frame for each token, and is greedy unless it is told otherwise.
    if lookup(settings, "model.durations") == "auto":
        settings = choose("model.durations", [1] if streaming else [0, 1, 2, 3, 4])
    if lookup(settings, "model.search.beam") == "auto":
        settings = choose("model.search.beam", 1 if streaming else 4)
    if lookup(settings, "batch.seconds") == "auto":
        settings = choose("batch.seconds", max(1, round(_between(facts.hours, rules.batch_seconds) / 5) * 5))
    if facts.feature_dim is not None:  # Speed perturbation resamples a waveform.
        settings = choose("augment.speeds", [1.0])
    return choose("trainer", length(settings, facts))


def length(settings: Settings, facts: CorpusFacts) -> Settings:
    """`max_steps` and `max_epochs`. If neither is set, the steps make up the epochs of the rules."""
    max_steps, max_epochs = lookup(settings, "trainer.max_steps"), lookup(settings, "trainer.max_epochs")
    step_seconds = lookup(settings, "batch.seconds")
    if max_steps in ("auto", None):
        max_steps = None
        if max_epochs is None and isinstance(step_seconds, int | float) and step_seconds > 0:
            rules = Rules.of(settings, facts)
            seconds = _between(facts.hours, rules.epochs) * facts.hours * 3600
            max_steps = max(round(seconds / step_seconds / 50) * 50, rules.min_steps)
    return {"max_steps": max_steps, "max_epochs": max_epochs}


def tokenizer(facts: CorpusFacts) -> dict[str, Any]:
    """Whole words for a closed list. Otherwise few pieces for little data, since each must be heard often."""
    if facts.closed_words is not None:
        return {"kind": "bpe", "vocab_size": facts.num_characters + sum(map(len, facts.closed_words))}
    pieces = round(_between(facts.hours, [(5, 64), (100, 256), (1000, 1024)]) / 16) * 16
    if facts.num_characters >= pieces:
        return {"kind": "character", "vocab_size": None}
    return {"kind": "bpe", "vocab_size": pieces}


def features(facts: CorpusFacts, streaming: bool = False) -> dict[str, Any]:
    """A model that streams gets those of sherpa-onnx, and no statistic of the utterance."""
    live = {"normalization": "global"} if streaming else {}
    if facts.feature_dim is not None:
        return {"kind": "precomputed", "dim": facts.feature_dim, "sample_rate": facts.feature_rate} | live
    return {"kind": "fbank", "gain_db": 10} | live if streaming else {"kind": "log_mel"}


def subsampling_factor(facts: CorpusFacts, frames_per_second: float, auto_tokenizer: bool) -> int:
    """Frames of 80 ms where tokens are whole words at a normal pace, else of 40 ms."""
    whole_words = auto_tokenizer and facts.closed_words is not None and facts.top_word_rate < 6
    wanted = frames_per_second * (0.08 if whole_words else 0.04)
    return max(factor for factor in (1, 2, 4, 8) if factor <= max(1, wanted + 1e-6))


def _between(hours: float, anchors: Sequence[tuple[float, float]]) -> float:
    """A power law through the anchors, and flat beyond them."""
    return float(np.exp(np.interp(math.log(hours), *np.log(sorted(anchors)).T)))
