"""A causal LM from transformers as a scorer, with its key-value cache."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from harken.decoding.beam import Choice


class CausalLmScorer:
    """Continues rows of embeddings. They are padded on the left, and each counts its own positions."""

    def __init__(self, network: Any, logits: Callable[[Tensor], Tensor], prompts: Sequence[Tensor]) -> None:
        self._network, self._logits = network, logits
        ones = [torch.ones(len(row), dtype=torch.int64, device=row.device) for row in prompts]
        self._mask = pad_sequence(ones, batch_first=True, padding_side="left")
        self._cache: Any = None
        # transformers is renaming the argument.
        renamed = "cache" in inspect.signature(network.base_model.forward).parameters
        self._cache_name = "cache" if renamed else "past_key_values"
        self._width = 1
        self._read(pad_sequence(list(prompts), batch_first=True, padding_side="left"))

    def log_probs(self) -> Tensor:
        return self._logits(self._states).log_softmax(-1).unflatten(0, (-1, self._width))

    def advance(self, choice: Choice) -> None:
        if choice.utterances is not None or choice.parents.shape[1] > 1:
            rows = choice.rows(len(self._mask), self._width)
            self._cache.reorder_cache(rows)
            self._mask, self._width = self._mask[rows], choice.parents.shape[1]
        self._mask = functional.pad(self._mask, (0, 1), value=1)
        self._read(self._network.get_input_embeddings()(choice.tokens.reshape(-1, 1)).float())

    def _read(self, embeddings: Tensor) -> None:
        output = self._network.base_model(
            inputs_embeds=embeddings,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -embeddings.shape[1] :],
            use_cache=True,
            **{self._cache_name: self._cache},
        )
        self._cache, self._states = getattr(output, self._cache_name), output.last_hidden_state[:, -1]
