"""Interpolated, modified Kneser-Ney smoothing (Chen and Goodman, 1998), in memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
_FALLBACK_DISCOUNTS = 0.5, 1.0, 1.5  # For a text too small or too regular to estimate them from.

Gram = tuple[str, ...]


def arpa_lines(sentences: Iterable[Sequence[str]], order: int) -> Iterator[str]:
    counts = _adjusted_counts(sentences, order)
    probabilities: dict[Gram, float] = {(): 1 / len(counts[0])}
    backoffs: dict[Gram, float] = {}
    for grams in counts:
        discounts = (0.0, *_discounts(grams))
        totals: Counter[Gram] = Counter()
        spare: dict[Gram, float] = defaultdict(float)
        for gram, count in grams.items():
            totals[gram[:-1]] += count
            spare[gram[:-1]] += discounts[min(count, 3)]
        backoffs |= {context: mass / totals[context] for context, mass in spare.items()}
        for gram, count in grams.items():
            own = (count - discounts[min(count, 3)]) / totals[gram[:-1]]
            probabilities[gram] = own + backoffs[gram[:-1]] * probabilities[gram[1:]]
    counts[0][START,], probabilities[START,] = 0, 1e-99

    yield "\\data\\"
    yield from (f"ngram {length}={len(grams)}" for length, grams in enumerate(counts, 1))
    for length, grams in enumerate(counts, 1):
        yield f"\n\\{length}-grams:"
        for gram in sorted(grams):
            backoff = f"\t{math.log10(backoffs[gram]):.6f}" if gram in backoffs else ""
            yield f"{math.log10(probabilities[gram]):.6f}\t{' '.join(gram)}{backoff}"
    yield "\n\\end\\"


def _adjusted_counts(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[Gram]]:
    """By length. A shorter n-gram counts the different words before it, unless it starts a sentence."""
    counts: list[Counter[Gram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        words = (START, *sentence, END)
        for stop in range(2, len(words) + 1):
            gram = words[max(0, stop - order) : stop]
            counts[len(gram) - 1][gram] += 1
    for length in range(order - 1, 0, -1):
        counts[length - 1].update(gram[1:] for gram in counts[length])
    counts[0][UNKNOWN,] += 0
    return counts[:2] + [grams for grams in counts[2:] if grams]


def _discounts(grams: Counter[Gram]) -> Sequence[float]:
    """For n-grams seen once, twice, and more often."""
    seen = Counter(grams.values())
    if not all(seen[times] for times in (1, 2, 3)):
        return _FALLBACK_DISCOUNTS
    ratio = seen[1] / (seen[1] + 2 * seen[2])
    found = [times - (times + 1) * ratio * seen[times + 1] / seen[times] for times in (1, 2, 3)]
    return (
        found if all(0 < discount < times for times, discount in enumerate(found, 1)) else _FALLBACK_DISCOUNTS
    )
