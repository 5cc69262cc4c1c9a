"""The contract that every model keeps, so that training and inference never ask for its type."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import BeforeValidator, SerializeAsAny
from torch import Tensor, nn

from harken.batch import Batch, Languages
from harken.decoding.methods import complete_search, run_search
from harken.decoding.search import Hypothesis, NBest, Search
from harken.encoders import ENCODERS, Encoder, EncoderSpec
from harken.encoders.cache import FrameCache
from harken.errors import HarkenError
from harken.models.vocabulary import choose_vocabulary
from harken.registry import Registry
from harken.sequences import Padded
from harken.spec import Spec
from harken.text.tokenizers import Tokenizer, TokenizerSpec

WINDOW_SECONDS = 30.0
_LEAST_WINDOW_SECONDS = 6.0
_CAP_MARGIN, _CAP_SLACK = 1.5, 8
_LEAST_RATE = 4.0  # A model that learned from slow speech must not cut off ordinary speech.


@dataclass(frozen=True)
class Loss:
    """A sum, not a mean: only the trainer knows the count over all of a step's batches and devices."""

    sum: Tensor
    count: int
    parts: Mapping[str, Tensor]
    """The detached sums that make up the loss, by name."""
    blanks: Tensor | None = None
    """From a CTC head: the number of frames whose best class is the blank, and the number of all frames."""


@dataclass(frozen=True)
class Rejection:
    """Why a model cannot learn from an utterance."""

    reason: str
    """A short, stable name in snake case."""
    message: str
    """The values, the rule and the remedy."""


@dataclass(frozen=True)
class SpeechFacts:
    """What the training speech is like, in the model's tokens."""

    token_ids: Sequence[int]
    """Those that occur, in order."""
    top_token_rate: float
    """Tokens a second in the fastest speech."""
    longest_seconds: float = WINDOW_SECONDS
    languages: Languages = (None,)
    """Those that the rows name, with None if some name none."""
    texts: Iterable[str] = ()
    """A sample of the normalised transcripts. It can be read once."""
    examples: Iterable[tuple[Tensor, str]] = ()
    """Some clips with their normalised transcripts, each decoded when it is asked for."""


class Model(nn.Module, ABC):
    window_seconds: Tensor
    """The pieces in which long audio is heard. Models do badly on clips far longer than they know."""
    heads: tuple[str, ...]
    """The keys of `outputs`, which decide the searches that the model has."""
    search_options: tuple[str, ...] = ()
    """The decoding options that the model reads itself, such as `language`."""
    search_defaults = Search()
    ctc_alone = False
    """Whether `search` needs nothing but `ctc_log_probs`, which can be joined across windows."""
    reads_timelines = False
    """Whether `forward` uses a batch's `timelines`."""
    starts_close = False
    """Whether, though some weights are new, it needs only the short run of a model that adapts."""
    in_first_stage = False
    """Set by the trainer, for a model whose spec `has_first_stage`."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("window_seconds", torch.tensor(WINDOW_SECONDS))
        self.frame_cache: FrameCache | None = None
        """Set by the trainer when the encoder has a frozen part."""

    @abstractmethod
    def forward(self, batch: Batch) -> Loss: ...

    @abstractmethod
    def outputs(self, inputs: Padded, search: Search, languages: Languages) -> dict[str, Any]:
        """What each head gives a search."""

    @abstractmethod
    def reject_reason(self, num_samples: int, tokens: Sequence[int]) -> Rejection | None:
        """Why `forward` cannot take this utterance, if it cannot."""

    def complete(self, search: Search) -> Search:
        """`search` with this model's defaults. One that it cannot run is a `HarkenError`."""
        return complete_search(search, self.search_defaults, self.heads, self.search_options)

    def search(self, inputs: Padded, search: Search, languages: Languages) -> list[NBest]:
        """Run a completed search."""
        return run_search(search, self.outputs(inputs, search, languages))

    def search_with_prompts(
        self, inputs: Padded, search: Search, languages: Languages, prompts: Sequence[str | None]
    ) -> list[NBest]:
        """`search`, for rows with prompts of their own. The search's prompt overrules them."""
        if search.prompt is not None or "prompt" not in self.search_options or not any(prompts):
            return self.search(inputs, search, languages)
        found = dict[int, NBest]()
        for prompt in dict.fromkeys(prompts):
            rows = [row for row, own in enumerate(prompts) if own == prompt]
            prompted = search.model_copy(update={"prompt": prompt or None})
            lists = self.search(inputs.select(rows), prompted, [languages[row] for row in rows])
            found.update(zip(rows, lists, strict=True))
        return [found[row] for row in range(len(inputs))]

    def decode(self, inputs: Padded, search: Search | None = None) -> list[Hypothesis]:
        """The best hypothesis for each row."""
        found = self.search(inputs, self.complete(search or Search()), [None] * len(inputs))
        return [hypotheses[0] for hypotheses in found]

    @property
    def max_samples(self) -> int | None:
        """The longest clip that can be decoded in one piece."""
        return self.encoder.max_samples

    @property
    def has_word_times(self) -> bool:
        """Whether a search takes `timestamps`."""
        return "ctc" in self.heads or "transducer" in self.heads

    def text_seconds(self, seconds: np.ndarray, num_tokens: np.ndarray) -> np.ndarray | None:
        """The audio that costs as much as each row's text, for grouping rows. None if that is slight."""
        return self.loss_seconds(seconds, num_tokens)

    def loss_seconds(self, seconds: np.ndarray, num_tokens: np.ndarray) -> np.ndarray | None:
        """The same for a loss that grows with frames times tokens. It counts in `batch.device_seconds`."""
        return None

    def joined_seconds(self, seconds: np.ndarray, num_tokens: np.ndarray) -> np.ndarray | None:
        """For a model that joins clips of one language into windows: each row's share of one."""
        return None

    def vocabulary_layers(self) -> list[nn.Module]:
        """The layers whose parameters have a row for each token of a tokenizer that Harken trained."""
        return []

    def observe(self, facts: SpeechFacts) -> None:
        """Called before training."""
        self.window_seconds.fill_(min(max(facts.longest_seconds, _LEAST_WINDOW_SECONDS), WINDOW_SECONDS))

    def ctc_log_probs(self, inputs: Padded) -> Padded:
        """(rows, frames, classes), with the blank last."""
        raise HarkenError("This model has no CTC head, which log_probs needs. Use one that has.")

    def require_languages(self, languages: Iterable[str | None], search: Search | None = None) -> None:
        """Raise `HarkenError` unless these languages can be trained on or, given a search, decoded."""

    def require_prompt(self, prompt: str, num_samples: int, num_tokens: int) -> None:
        """Raise `HarkenError` unless a row's prompt fits beside its clip and the tokens of its text."""

    def languages_of(self, inputs: Padded, search: Search) -> Languages:
        """Those in which clips would be decoded if their rows named none."""
        return [None] * len(inputs)

    def learned_settings(self) -> dict[str, Any]:
        """What `observe` found that belongs in the saved model's settings."""
        return {}

    def encode(self, batch: Batch) -> Padded:
        if self.frame_cache and batch.keys and (frozen_part := self.encoder.frozen_part()):
            frames = self.frame_cache.encode(frozen_part, batch.inputs, batch.keys)
            return self.encoder.after_frozen_part(frames, batch.seeds)
        return self.encoder(batch.inputs, batch.seeds)

    def train(self, mode: bool = True) -> Self:
        """Frozen parts stay in evaluation mode."""
        super().train(mode)
        _keep_frozen_in_eval(self)
        return self

    def reject_audio(self, num_samples: int, num_frames: int, limit: int | None) -> Rejection | None:
        """The part of `reject_reason` that all models share."""
        seconds = num_samples / self.encoder.sample_rate
        if limit is not None and num_samples > limit:
            most = limit / self.encoder.sample_rate
            return Rejection(
                "too_long",
                f"The model takes {most:g} s at most, and this clip lasts {seconds:.2f} s. Split the clip.",
            )
        if num_frames == 0:
            return Rejection(
                "too_short", f"{seconds:.3f} s of audio give the model no frame. Remove the row."
            )
        return None


def _keep_frozen_in_eval(module: nn.Module) -> None:
    trainable = [weight.requires_grad for weight in module.parameters()]
    if trainable and not any(trainable):
        nn.Module.train(module, False)
    elif not all(trainable):
        for child in module.children():
            _keep_frozen_in_eval(child)


class ModelSpec(Spec, ABC):
    kind: str
    has_first_stage: ClassVar[bool] = False
    """Whether the model has a cheaper or safer way to train at the start of a run."""
    skips_weights: ClassVar[bool] = False
    """Whether a step of the main stage may leave some trainable weight without a gradient."""

    @abstractmethod
    def build(self, encoder: Encoder, tokenizer: Tokenizer) -> Model: ...

    def suited_to(self, encoder: EncoderSpec) -> Self:
        """With values that suit this encoder, for the settings that were not given."""
        return self

    def settled(self, before: "ModelSpec | None") -> Self:
        """With what must never change written into the settings. `before` are those of a run that resumes."""
        return self

    def make_tokenizer(
        self, spec: TokenizerSpec | None, encoder: EncoderSpec, texts: Iterable[str]
    ) -> Tokenizer:
        return choose_vocabulary(self.require_tokenizer(spec), texts, encoder, None, "new")

    def require_tokenizer(self, spec: TokenizerSpec | None) -> TokenizerSpec:
        if spec is None:
            raise HarkenError(f"A {self.kind} model has no tokenizer of its own. Set tokenizer=auto.")
        return spec


MODELS: Registry[ModelSpec] = Registry("model")
AnyEncoder = Annotated[SerializeAsAny[EncoderSpec], BeforeValidator(ENCODERS.validate)]
AnyModel = Annotated[SerializeAsAny[ModelSpec], BeforeValidator(MODELS.validate)]


class Architecture(Spec):
    """Everything needed to build a model, but for its tokenizer and weights."""

    encoder: AnyEncoder
    model: AnyModel

    def build(self, tokenizer: Tokenizer) -> Model:
        encoder = self.encoder.build()
        if self.encoder.frozen:
            encoder.requires_grad_(False)
        return self.model.build(encoder, tokenizer)


class OutputCap(nn.Module):
    """Stops a decoder that would never end, by what the training speech could fit into a clip."""

    tokens_per_second: Tensor

    def __init__(self, tokens_per_second: float = 10.0) -> None:
        super().__init__()
        self.register_buffer("tokens_per_second", torch.tensor(tokens_per_second))

    def fit(self, top_token_rate: float) -> None:
        self.tokens_per_second.fill_(max(top_token_rate, _LEAST_RATE))

    def forward(self, seconds: Tensor) -> Tensor:
        """The most tokens for clips of these durations, on the host."""
        return (_CAP_MARGIN * float(self.tokens_per_second) * seconds).ceil().long() + _CAP_SLACK
