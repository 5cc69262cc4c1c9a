"""Whisper's two sources of time: the tokens that open and close a segment, and the decoder's attention."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harken.models.whisper_decoder import run_decoder
from harken.sequences import Padded

Head = tuple[int, int]
"""A decoder layer, and a head of its attention to the audio."""

_LAG_FRAMES = 2  # Attention moves on a little after the speech does.
_REACH_FRAMES = 30  # No token lasts longer than this on either side of where it is attended most.
_PAUSE_FRAMES, _STRANDED_FRAMES = 10, 100
_LOUD_SHARE, _MOST_RANGE_DECIBELS = 0.35, 50.0


@dataclass(frozen=True)
class TimeTokens:
    """`<|0.00|>` and those that follow it, one for each edge of the window's frames."""

    ids: range
    frame_samples: int

    def at(self, sample: int) -> int:
        return self.ids[min(round(sample / self.frame_samples), len(self.ids) - 1)]


def alignment_heads(config: Any, decoder: Any) -> list[Head]:
    """The generation config's. Without any, or with those of a deeper model, all in the upper layers."""
    num_layers, num_heads = len(decoder.layers), decoder.config.decoder_attention_heads
    named = [(layer, head) for layer, head in getattr(config, "alignment_heads", None) or ()]
    if named and all(layer < num_layers and head < num_heads for layer, head in named):
        return named
    return list(product(range(num_layers // 2, num_layers), range(num_heads)))


def attend(
    decoder: Any, heads: Sequence[Head], tokens: Tensor, frames: Tensor, heard: int
) -> tuple[Tensor, Tensor]:
    """One row's states, and (tokens, heard): the heads' mean attention to the first `heard` frames."""
    total = torch.zeros(len(tokens), heard, device=frames.device)

    def add(own: list[int], attention: Any, inputs: tuple[Tensor]) -> None:
        # The fused kernel keeps its weights to itself.
        sides = attention.q_proj(inputs[0][0]), attention.k_proj(frames[:heard])
        queries, keys = (side.unflatten(-1, (attention.num_heads, -1))[:, own] for side in sides)
        total.add_(
            (attention.scaling * torch.einsum("thd,fhd->htf", queries, keys)).float().softmax(-1).sum(0)
        )

    with ExitStack() as hooks:
        for layer in {layer for layer, _ in heads}:
            hook = partial(add, [head for own, head in heads if own == layer])
            hooks.enter_context(decoder.layers[layer].encoder_attn.register_forward_pre_hook(hook))
        states = run_decoder(decoder, tokens[None], Padded.from_rows([frames]))[0]
    return states, total / len(heads)


def token_frames(attention: np.ndarray, samples: np.ndarray, frame_samples: int) -> list[tuple[int, int]]:
    """Each token's start and stop. `attention` has a row for writing each, and a last for the end token."""
    shares = attention / np.linalg.norm(attention, axis=0).clip(min=1e-12)
    edges, is_loud = _edges(shares), _loud_frames(samples, frame_samples)
    edges[1:-1] = np.maximum(edges[1:-1] - _LAG_FRAMES, np.minimum(edges[1:-1], np.arange(1, len(shares))))
    found: list[tuple[int, int]] = []
    for row, start, stop in zip(attention[:-1], edges.tolist(), edges[1:].tolist(), strict=False):
        if stop > start:  # The path gives every frame to some token, pauses and skipped speech too.
            peak = start + int(row[start:stop].argmax())
            if not found and not is_loud[: min(stop, peak + _REACH_FRAMES)].any():
                peak = stop  # The first token was written with a look at the silence before it.
            start, stop = max(start, peak - _REACH_FRAMES), min(stop, peak + _REACH_FRAMES)
            if len(loud := start + np.flatnonzero(is_loud[start:stop])):
                run = max(np.split(loud, 1 + np.flatnonzero(np.diff(loud) > _PAUSE_FRAMES)), key=len)
                start, stop = int(run[0]), int(run[-1]) + 1
        found.append((start, stop))
    return found


def beside(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    """To write its first token, Whisper may look at the clip's start, however late the speech begins."""
    is_stranded = second[0] - first[1] > _STRANDED_FRAMES
    return (second[0] - _REACH_FRAMES // 2, second[0]) if is_stranded else first


def _edges(scores: np.ndarray) -> np.ndarray:
    """Share out the frames among the rows, in order, for the highest sum. If it can, each gets some."""
    num_rows, num_frames = scores.shape
    if num_frames < num_rows:
        return np.arange(num_rows + 1) * num_frames // num_rows
    sums = np.pad(scores.cumsum(1, np.float64), ((0, 0), (1, 0)))
    best, entries = np.r_[-np.inf, sums[0, 1:]], []  # For the rows so far, by the frame at which they stop.
    for own in sums[1:]:
        entries.append(best - own)
        best = own + np.r_[-np.inf, np.maximum.accumulate(entries[-1])[:-1]]
    edges = [num_frames]
    for entry in reversed(entries):
        edges.append(int(entry[: edges[-1]].argmax()))
    return np.array([0, *reversed(edges)])


def _loud_frames(samples: np.ndarray, size: int) -> np.ndarray:
    frames = np.pad(samples, (0, -len(samples) % size)).reshape(-1, size)
    decibels = 10 * np.log10(frames.var(1) + 1e-10)
    background, speech = np.quantile(decibels, [0.05, 0.95])
    background = max(background, speech - _MOST_RANGE_DECIBELS)
    return decibels > background + _LOUD_SHARE * (speech - background)
