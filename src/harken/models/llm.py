"""Any causal LM from transformers, driven by embeddings: its forward pass and its scorer."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from harken.decoding.beam import Choice
from harken.errors import HarkenError
from harken.pretrained.lora import Lora, recompute_activations
from harken.pretrained.source import Pretrained
from harken.sequences import Padded, to_device


class LlmSpec(Pretrained):
    lora: Lora = None
    """Without it the LLM is frozen."""
    checkpointing: bool = False

    def build(self) -> "LanguageModel":
        if self.read("AutoConfig").is_encoder_decoder:
            raise HarkenError(f"{self.source} is an encoder-decoder model. Name a causal, decoder-only LLM.")
        network = self.read_model("AutoModelForCausalLM").requires_grad_(False)
        model = LanguageModel(network)
        model.require_usable(self.source)
        if self.lora:
            self.lora.apply(network.base_model)
        if self.checkpointing:
            recompute_activations(network)
        return model


class LanguageModel(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self._config = network.config.get_text_config()
        self.num_tokens, self.dim = network.get_input_embeddings().weight.shape
        self._per_layer_dim = getattr(self._config, "hidden_size_per_layer_input", None)
        self.context: int = getattr(self._config, "max_position_embeddings", None) or 2**31

    def embed(self, tokens: Tensor) -> Tensor:
        embeddings = self.network.get_input_embeddings()
        return embeddings(to_device(tokens, embeddings.weight.device)).float()

    def token_inputs(self, tokens: Tensor) -> Tensor:
        """Their embeddings. Gemma's layers each have their own too, which ride along in further columns."""
        embeddings = self.embed(tokens)
        if not self._per_layer_dim:
            return embeddings
        own = self.network.get_decoder().embed_tokens_per_layer(tokens.to(embeddings.device))
        return torch.cat([embeddings, own.float()], -1)

    def frame_inputs(self, frames: Tensor) -> Tensor:
        """Projected speech takes the pad token's further columns, as Gemma's own audio does."""
        if not self._per_layer_dim:
            return frames
        rest = self.token_inputs(torch.tensor([self._config.pad_token_id or 0]))[:, self.dim :]
        return torch.cat([frames, rest.expand(len(frames), -1)], -1)

    def run(self, inputs: Tensor, **options: Any) -> Any:
        if not self._per_layer_dim:
            return self.network.base_model(inputs_embeds=inputs, **options)
        options["per_layer_inputs"] = inputs[..., self.dim :].unflatten(-1, (-1, self._per_layer_dim))
        return self.network.get_decoder()(inputs_embeds=inputs[..., : self.dim], **options)

    def states(self, inputs: Padded) -> Padded:
        """Padding comes last, where causal attention never looks, so there is no mask."""
        return inputs.with_data(self.run(inputs.grid(), use_cache=False).last_hidden_state)

    @torch.no_grad()
    def require_usable(self, name: str) -> None:
        """Training and decoding both go round the network's own forward, so check that nothing is lost."""
        tokens = torch.arange(1, 5)[None]
        try:
            expected = self.network(tokens).logits[0, 2].log_softmax(-1)
            states = self.states(Padded(self.token_inputs(tokens[:, :3]), torch.tensor([3]))).data
            scorer = CausalLmScorer(self, [self.token_inputs(tokens[0, :2]), self.token_inputs(tokens[0])])
            scorer.advance(Choice(torch.tensor([0]), torch.tensor([[0, 0]]), tokens[:, 2:]))
            found = torch.stack([self.logits(states[0, 2]).log_softmax(-1), scorer.log_probs()[0, 0]])
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            found = expected = torch.tensor(torch.nan)
        if not torch.allclose(found, expected, atol=1e-2, rtol=1e-3):
            raise HarkenError(
                f"{name} is not causal, has no key-value cache, or changes its logits in a way that Harken "
                "does not know. Name another LLM."
            )

    def logits(self, states: Tensor) -> Tensor:
        logits = self.network.get_output_embeddings()(states).float()
        scale = getattr(self._config, "logit_scale", None) or 1
        scale /= getattr(self._config, "logits_scaling", None) or 1
        if scale != 1:
            logits = logits * scale
        cap = getattr(self._config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits


class CausalLmScorer:
    """Continues rows of embeddings. They are padded on the left, and each counts its own positions."""

    def __init__(self, llm: LanguageModel, prompts: Sequence[Tensor]) -> None:
        self._llm, self._width = llm, 1
        ones = [torch.ones(len(row), dtype=torch.int64, device=row.device) for row in prompts]
        self._mask = pad_sequence(ones, batch_first=True, padding_side="left")
        self._cache: Any = None
        # transformers is renaming the argument.
        renamed = "cache" in inspect.signature(llm.network.base_model.forward).parameters
        self._cache_name = "cache" if renamed else "past_key_values"
        self._read(pad_sequence(list(prompts), batch_first=True, padding_side="left"))

    def log_probs(self) -> Tensor:
        return self._llm.logits(self._states).log_softmax(-1).unflatten(0, (-1, self._width))

    def advance(self, choice: Choice) -> None:
        if choice.utterances is not None or choice.parents.shape[1] > 1:
            rows = choice.rows(len(self._mask), self._width)
            self._cache.reorder_cache(rows)
            self._mask, self._width = self._mask[rows], choice.parents.shape[1]
        self._mask = functional.pad(self._mask, (0, 1), value=1)
        self._read(self._llm.token_inputs(choice.tokens.reshape(-1, 1)))

    def _read(self, embeddings: Tensor) -> None:
        output = self._llm.run(
            embeddings,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -embeddings.shape[1] :],
            use_cache=True,
            **{self._cache_name: self._cache},
        )
        self._cache, self._states = getattr(output, self._cache_name), output.last_hidden_state[:, -1]
