"""Makes the windows that Whisper trains on, as a pure function of a batch's rows and their seeds.

Whisper learned from full windows, with times and with the text before them. It forgets what fine-tuning never
shows it, and a short clip alone costs as much as a full window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harken.models.whisper_times import TimeTokens

_MOST_GAP_SECONDS = 0.4
_CUT_OFF_SHARE = 0.5
_SLOWEST_SPEED = 0.9
_STREAM = 7  # Keeps these random numbers apart from the masks', which have the same seeds.


class Phrase(NamedTuple):
    """Tokens, and the samples in which they are spoken."""

    start: int
    stop: int
    tokens: Sequence[int]


class Row(NamedTuple):
    samples: Tensor
    phrases: Sequence[Phrase]
    """The whole text. Unless the corpus has times of its own, it is one phrase as long as the clip."""
    language: str | None
    prompt: Sequence[int]
    before: Sequence[int] = ()
    """What was said just before it."""

    @property
    def tokens(self) -> list[int]:
        return [token for phrase in self.phrases for token in phrase.tokens]


class Window(NamedTuple):
    rows: Sequence[int]
    """Their positions in the batch."""
    samples: Tensor
    prompt: Sequence[int]
    labels: Sequence[int]
    is_timed: bool


@dataclass(frozen=True)
class WindowMaker:
    sample_rate: int
    num_samples: int
    num_tokens: int
    """For the labels and the prompt together."""
    num_prompt_tokens: int
    times: TimeTokens | None
    join: bool
    timestamp_share: float
    prompt_share: float

    def __call__(self, rows: Sequence[Row], seeds: Sequence[int]) -> list[Window]:
        alone = [{index: 0} for index in range(len(rows))]
        groups = self._pack(rows, np.random.default_rng(seeds)) if self.join else alone
        return [
            self._window(rows, gaps, np.random.default_rng([seeds[min(gaps)], _STREAM])) for gaps in groups
        ]

    def clips_per_window(self, seconds: np.ndarray, num_tokens: np.ndarray) -> np.ndarray:
        """How many like each of these are sure to fit into one."""
        by_audio = self.num_samples / self.sample_rate // (seconds / _SLOWEST_SPEED + _MOST_GAP_SECONDS)
        return np.minimum(by_audio, self.num_tokens // (num_tokens + 2)).clip(min=1)

    def _pack(self, rows: Sequence[Row], random: np.random.Generator) -> list[dict[int, int]]:
        """Each window's rows, with the gap before each. A row goes into the first window that has room."""
        groups: list[dict[int, int]] = []
        for index in random.permutation(len(rows)).tolist():
            gap = round(random.uniform(0, _MOST_GAP_SECONDS) * self.sample_rate)
            own = {index: min(gap, self.num_samples - len(rows[index].samples))}
            if roomy := next((group for group in groups if self._fit(rows, group | own)), None):
                roomy |= own
            else:
                groups.append(own)
        return groups

    def _fit(self, rows: Sequence[Row], gaps: dict[int, int]) -> bool:
        members = [rows[index] for index in gaps]
        text = sum(len(phrase.tokens) + 2 for row in members for phrase in row.phrases)
        prompt = len(_own_prompts(members))
        return (
            len({row.language for row in members}) == 1
            and sum(gaps.values()) + sum(len(row.samples) for row in members) <= self.num_samples
            and prompt <= self.num_prompt_tokens
            and prompt + text < self.num_tokens
        )

    def _window(self, rows: Sequence[Row], gaps: dict[int, int], random: np.random.Generator) -> Window:
        members, pieces, phrases, length = [rows[index] for index in gaps], [], [], 0
        for row, gap in zip(members, gaps.values(), strict=True):
            pieces += [row.samples.new_zeros(gap), row.samples]
            phrases += [
                Phrase(length + gap + a, length + gap + b, text) for a, b, text in row.phrases if text
            ]
            length += gap + len(row.samples)
        labels = [token for phrase in phrases for token in phrase.tokens]
        fits = 0 < len(labels) + 2 * len(phrases) < self.num_tokens
        if is_timed := bool(random.random() < self.timestamp_share and self.times and fits):
            assert self.times
            labels = list(_timed(phrases, self.times))
            # In a recording, a window often ends within a phrase. Whisper then writes only when that starts.
            room = self.num_samples - length
            alike = (row for row in rows if row.language == members[0].language and row.tokens)
            longer = [row for row in alike if 0 < room < row.phrases[0].stop and not row.phrases[0].start]
            if self.join and longer and random.random() < _CUT_OFF_SHARE:
                pieces.append(longer[random.integers(len(longer))].samples[:room])
                labels.append(max(labels[-1], self.times.at(length)))
        prompt = _own_prompts(members)
        if not prompt and random.random() < self.prompt_share:
            prompt = list(members[0].before)
        room = max(0, min(self.num_prompt_tokens, self.num_tokens - len(labels) - 1))
        return Window(list(gaps), torch.cat(pieces), prompt[max(0, len(prompt) - room) :], labels, is_timed)


def _own_prompts(rows: Sequence[Row]) -> list[int]:
    return list(chain.from_iterable(dict.fromkeys(tuple(row.prompt) for row in rows)))


def _timed(phrases: Sequence[Phrase], times: TimeTokens) -> Iterator[int]:
    """Each phrase between its two times. Rounding never makes it end as it starts, or overlap the last."""
    end = times.ids[0]
    for phrase in phrases:
        start = max(times.at(phrase.start), end)
        end = min(max(times.at(phrase.stop), start + 1), times.ids[-1])
        yield from (start, *phrase.tokens, end)
