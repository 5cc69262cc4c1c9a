"""Whisper's decoder: its start tokens, for training and decoding alike, and its scorer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harken.decoding.beam import Choice
from harken.errors import HarkenError
from harken.sequences import Padded
from harken.text.languages import language_code


class StartTokens:
    def __init__(self, config: Any, source: str, stand_in: str | None) -> None:
        """`config` is the model's generation config."""
        if getattr(config, "no_timestamps_token_id", None) is None:
            raise HarkenError(
                f"{source} does not say which its start tokens are. Copy generation_config.json into it from "
                "the Whisper model that it was made from."
            )
        self.start, self.no_timestamps = config.decoder_start_token_id, config.no_timestamps_token_id
        self.previous: Any = getattr(config, "prev_sot_token_id", None)
        """It comes before a prompt."""
        multilingual = getattr(config, "is_multilingual", hasattr(config, "lang_to_id"))
        languages = config.lang_to_id if multilingual else {}
        self.languages: dict[str, int] = {name.strip("<|>"): token for name, token in languages.items()}
        """By code. An English-only model has none, and no tasks."""
        self.tasks: dict[str, int] = config.task_to_id if multilingual else {}
        self.stand_in = stand_in
        if stand_in and not self.known(stand_in):
            raise HarkenError(f"model.stand_in_language must be one that Whisper has. {self._choices()}")

    def __len__(self) -> int:
        return 4 if self.languages else 2

    def build(self, language: str, task: str) -> list[int]:
        code = self.code(language)
        if self.languages:
            return [self.start, self.languages[code], self.tasks[task], self.no_timestamps]
        if task != "transcribe":
            raise HarkenError(f"An English-only Whisper cannot {task}. Name a multilingual one.")
        return [self.start, self.no_timestamps]

    def code(self, language: str) -> str:
        """Whisper's code for a name such as `fr`, `pt-BR` or `French`."""
        if code := self.known(language) or (self.stand_in and self.known(self.stand_in)):
            return code
        raise HarkenError(
            f"This Whisper has no language '{language}'. {self._choices()} To teach it a new one "
            "under the token of a related language, train with model.stand_in_language=CODE."
        )

    def known(self, language: str) -> str | None:
        """Whisper's own codes and names come first. Some are outdated, as `jw` is for `jv`."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        name, codes = language.strip().lower().strip("<|>"), tuple(self.languages or ["en"])
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        found = code if code in codes else language_code(name, codes)
        return found if found in codes else None

    def _choices(self) -> str:
        """The nearest spelling would be another language: `fi` for `fil`."""
        return f"Choose from: {', '.join(sorted(self.languages or ['en']))}."


def run_decoder(decoder: Any, tokens: Tensor, frames: Padded, cache: Any = None) -> Tensor:
    """The states for (rows, tokens). The network's own forward has no way to mask the audio.

    With a cache, `tokens` is either the whole start or one more token.
    """
    start = cache.get_seq_length() if cache is not None else 0
    positions = decoder.embed_positions.weight[start : start + tokens.shape[1]]
    states = decoder.embed_tokens(tokens).float() + positions
    states = functional.dropout(states, decoder.dropout, decoder.training)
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
