"""Whisper's decoder as a scorer, with its key-value cache."""

from typing import Any

import torch
from torch import Tensor

from harken.decoding.beam import Choice
from harken.sequences import Padded


def run_decoder(decoder: Any, tokens: Tensor, frames: Padded, cache: Any = None) -> Tensor:
    """The states for (rows, tokens). The network's own forward has no way to mask the audio.

    With a cache, `tokens` is either the whole start or one more token.
    """
    start = cache.get_seq_length() if cache is not None else 0
    states = (
        decoder.embed_tokens(tokens).float() + decoder.embed_positions.weight[start : start + tokens.shape[1]]
    )
    states = torch.nn.functional.dropout(states, decoder.dropout, decoder.training)
    padded = frames.lengths.min() < frames.data.shape[1]
    mask = frames.mask[:, None, None, :] if padded else None
    for layer in decoder.layers:  # Given no mask for the text, the layers attend causally.
        states = layer(states, None, frames.data, mask, cache)
    return decoder.layer_norm(states)


class WhisperScorer:
    def __init__(
        self, decoder: Any, frames: Padded, starts: Tensor, banned: Tensor, banned_first: Tensor
    ) -> None:
        """`starts` are each row's start tokens. `banned` and `banned_first` are masks over the classes."""
        from transformers import DynamicCache, EncoderDecoderCache

        self._decoder, self._frames, self._tokens = decoder, frames, starts
        self._banned, self._banned_next = banned, banned | banned_first
        self._cache: Any = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self._width = 1

    def log_probs(self) -> Tensor:
        states = run_decoder(self._decoder, self._tokens, self._frames, self._cache)[:, -1]
        log_probs = (states @ self._decoder.embed_tokens.weight.T).float().log_softmax(-1)
        return log_probs.masked_fill(self._banned_next, -torch.inf).unflatten(0, (-1, self._width))

    def advance(self, choice: Choice) -> None:
        rows, width = choice.rows(len(self._tokens), self._width), choice.parents.shape[1]
        self._cache.self_attention_cache.reorder_cache(rows)
        if choice.utterances is not None or width != self._width:  # An utterance's prefixes share its audio.
            self._cache.cross_attention_cache.reorder_cache(rows)
            # From here on the layers read the cache, and only the lengths matter.
            self._frames = self._frames.with_data(self._frames.data[..., :0]).select(rows)
        self._tokens, self._width, self._banned_next = choice.tokens.reshape(-1, 1), width, self._banned
