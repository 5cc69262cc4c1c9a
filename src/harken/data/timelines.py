"""When each part of a row's text is spoken, and what was said before it."""

import json
from collections.abc import Callable, Sequence
from itertools import pairwise

from harken.data.utterance import Utterance
from harken.text.timeline import Timeline
from harken.text.writing import join_texts


def write(cues: Sequence[tuple[float, float, str]], before: str) -> str:
    """An `Utterance.timeline`. The cues' starts and ends are shares of the row's duration."""
    return json.dumps({"cues": cues, "before": before}, ensure_ascii=False)


def read(row: Utterance, previous: Utterance, encode: Callable[[str], list[int]]) -> Timeline:
    """A row with none of its own is one phrase, and follows the `previous` row of its corpus."""
    tokens = encode(row.text)
    if not row.timeline:  # The same text twice would teach a model to copy its prompt.
        follows = previous.language == row.language and previous.text != row.text
        return Timeline([(0.0, 1.0, tokens)], encode(previous.text) if follows else [])
    known = json.loads(row.timeline)
    starts, ends, texts = zip(*known["cues"], strict=True)
    edges = [(0, 0)]  # The cues and the tokens before each phrase. Two cues that share a token are one.
    for count in range(1, len(texts)):
        if (so_far := encode(join_texts(texts[:count]))) == tokens[: len(so_far)]:
            edges.append((count, len(so_far)))
    phrases = [
        (min(starts[a:b]), max(ends[a:b]), tokens[first:stop])
        for (a, first), (b, stop) in pairwise([*edges, (len(texts), len(tokens))])
    ]
    return Timeline(phrases, encode(known["before"]))
