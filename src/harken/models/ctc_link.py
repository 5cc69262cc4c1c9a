"""Gives an LLM what a CTC head heard, in the LLM's own embeddings and at one position a token.

So the LLM starts with text that it can read, and has only to learn to write it out and to settle its doubts.
LegoSLM (arXiv 2505.11352) mixes embeddings by CTC's posteriors over the LLM's own vocabulary. Here the head
may have any vocabulary, because the posteriors pass through words.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from random import Random

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from rapidfuzz import fuzz, process
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn
from torch.nn import functional

from harken.decoding.bias import Bias
from harken.decoding.confusions import Slot, confusion_network
from harken.decoding.search import Search
from harken.models.llm import LanguageModel
from harken.models.prompts import Context, Lexicon, plain_words
from harken.sequences import to_device
from harken.spec import Spec
from harken.text.tokenizers import PretrainedTokenizer
from harken.text.writing import is_unspaced

_LEAST_SHARE = 0.05  # A less likely text adds nothing to a mixture.
_NEIGHBOURS, _SEARCHED_WORDS = 4, 10_000


class CtcLinkSpec(Spec):
    temperature: PositiveFloat = 2.0
    """Flattens the probabilities of a word's spellings, since CTC is too sure of itself."""
    noise: float = Field(0.1, ge=0, le=1)
    """The share of the words that are put in doubt, or misheard, in training."""


class CtcLink(nn.Module):
    """A position is a mixture of tokens' embeddings, a mark of doubt, and the projected speech of its frames.

    The last two start at zero.
    """

    def __init__(
        self, spec: CtcLinkSpec, pieces: Sequence[str], tokenizer: PretrainedTokenizer, dim: int
    ) -> None:
        super().__init__()
        self.spec, self._pieces, self._tokenizer = spec, pieces, tokenizer
        self._alphabet = frozenset("".join(pieces).lower())
        self.doubt, self.gate = nn.Parameter(torch.zeros(dim)), nn.Parameter(torch.zeros(dim))

    def hear(self, frames: Tensor, log_probs: Tensor | None, context: Context, weight: float) -> list[Slot]:
        """A row's words, placed among its projected `frames`. The context's earn `weight` a letter."""
        if log_probs is None or not len(log_probs) or log_probs.isnan().any():  # NaN, if it has diverged.
            return []
        bias = Bias(Search(hotwords=self._favoured(context), hotword_weight=weight), self._pieces)
        slots, scale = confusion_network(log_probs.numpy(), self._pieces, bias), len(frames) / len(log_probs)
        placed = (Slot(scale * start, scale * stop, choices) for start, stop, choices in slots)
        return [slot.tempered(self.spec.temperature) for slot in placed if slot.best]

    def forward(
        self, slots: Sequence[Slot], llm: LanguageModel, scale: Tensor, frames: Tensor | None, room: int
    ) -> Tensor:
        """A position for each token of each slot's best text. More than `room` are averaged down to it."""
        places, tokens, shares = list[int](), list[int](), list[float]()  # The terms of the mixtures.
        doubts, edges = list[float](), list[tuple[float, float]]()  # For each position.
        for slot in slots:
            first, count = len(doubts), len(self._encode(slot.best))
            for text, share in slot.choices.items():
                if share >= _LEAST_SHARE or text == slot.best:
                    ids = self._encode(text)[:count]
                    places += range(first, first + len(ids))
                    tokens += ids
                    shares += [share] * len(ids)
            doubts += [1 - slot.choices[slot.best]] * count
            edges += pairwise(np.linspace(slot.start, slot.stop, count + 1).tolist())
        device, mixing = self.doubt.device, torch.zeros(len(doubts), len(tokens))
        mixing[places, range(len(tokens))] = torch.tensor(shares)
        extra = to_device(torch.tensor(doubts), device)[:, None] * self.doubt * scale
        if frames is not None:
            extra = extra + self.gate * (to_device(_overlaps(edges, len(frames)), device) @ frames)
        mixed = to_device(mixing, device) @ llm.token_inputs(torch.tensor(tokens, dtype=torch.int64))
        heard = mixed + functional.pad(extra, (0, mixed.shape[1] - llm.dim))
        return heard if len(heard) <= room else functional.adaptive_avg_pool1d(heard.T, room).T

    def _encode(self, text: str) -> list[int]:
        """A word brings a space with it, unless its script has none."""
        return (self._tokenizer.encode_plainly if is_unspaced(text[:1]) else self._tokenizer.encode)(text)

    def _favoured(self, context: Context) -> tuple[str, ...]:
        """Hot words, and those words of a phrase or a prompt that are rare enough to take several tokens."""
        phrases = list(map(plain_words, context.hotwords))
        parts = {word for words in (*phrases, plain_words(context.prompt or "")) for word in words}
        favoured = {words[0] for words in phrases if len(words) == 1}
        favoured |= {word for word in parts - favoured if len(self._encode(word)) > 1}
        return tuple(filter(self._alphabet.issuperset, favoured))


def nearest(hotwords: Sequence[str], slots: Sequence[Slot], count: int) -> Sequence[str]:
    """The `count` hot words that are most like something heard. Training had no longer list."""
    if len(hotwords) <= count or not slots:
        return hotwords[:count]
    likeness = process.cdist(hotwords, [slot.best for slot in slots], scorer=fuzz.ratio, processor=str.lower)
    return [hotwords[index] for index in sorted(np.argsort(-likeness.max(1), kind="stable")[:count])]


def _overlaps(edges: Sequence[tuple[float, float]], length: int) -> Tensor:
    """(stretches, length): the weights that average the steps in each stretch."""
    (starts, stops), steps = torch.tensor(edges).reshape(-1, 2).T[..., None], torch.arange(length)
    return functional.normalize((stops.minimum(steps + 1) - starts.maximum(steps)).clamp(min=0), p=1)


def slots_of(text: str) -> list[Slot]:
    """As a flawless head would hear `text`."""
    return [Slot(0, 0, {word: 1.0}) for word in plain_words(text)]


def mishear(
    slots: Sequence[Slot], share: float, lexicon: Lexicon, context: Context, random: Random
) -> list[Slot]:
    """Put a `share` of the words in doubt. A head makes few mistakes on the speech that it was trained on.

    The right word is the likelier one as often as its probability says, so the LLM can learn what that is
    worth. Hot words are misheard more, since they are listed for being hard.
    """
    hot, noisy = {word.lower() for word in context.hotwords}, []
    for slot in slots:
        word = slot.best
        if slot.choices[word] > 1 - _LEAST_SHARE and random.random() < share * (4 if word in hot else 1):
            right = 0.0 if word in hot else random.betavariate(2, 1)
            wrong = _misspell(word, random) if word in hot or random.random() < 0.3 else None
            wrong = wrong or _neighbour(word, lexicon, random)
            slot = slot.with_scores({wrong: math.log(1.001 - right), word: math.log(right + 0.001)})
        noisy.append(slot)
    return noisy


def _misspell(word: str, random: Random) -> str:
    """Drop, add or change a letter. A new one comes from the word itself, and so from its script."""
    place = random.randrange(len(word))
    removed, added = random.choice([(1, ""), (0, random.choice(word)), (1, random.choice(word))])
    return (word[:place] + added + word[place + removed :]).strip() or word


def _neighbour(word: str, lexicon: Lexicon, random: Random) -> str:
    """Another word that is spelled much like it."""
    found = process.extract(
        word, lexicon.words[:_SEARCHED_WORDS], scorer=Levenshtein.distance, limit=_NEIGHBOURS
    )
    return random.choice([other for other, _, _ in found if other != word] or [word])
