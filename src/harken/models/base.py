"""The contract that every model keeps, so that training and inference never ask for its type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from harken.batch import Batch
from harken.decoding.hypothesis import Hypothesis
from harken.encoders import Encoder
from harken.registry import Registry
from harken.sequences import Padded
from harken.spec import Spec
from harken.text.tokenizers import Tokenizer


@dataclass(frozen=True)
class Loss:
    """A sum, not a mean: only the trainer knows the count over all of a step's batches and devices."""

    sum: Tensor
    count: int
    parts: Mapping[str, Tensor]
    """The detached sums that make up the loss, by name."""


@dataclass(frozen=True)
class Rejection:
    """Why a model cannot learn from an utterance."""

    reason: str
    """A short, stable name in snake case."""
    message: str
    """The values, the rule and the remedy."""


class Model(nn.Module, ABC):
    encoder: Encoder

    @abstractmethod
    def forward(self, batch: Batch) -> Loss: ...

    @abstractmethod
    def decode(self, inputs: Padded) -> list[Hypothesis]:
        """The best hypothesis for each row."""

    @abstractmethod
    def reject_reason(self, num_samples: int, tokens: Sequence[int]) -> Rejection | None:
        """Why `forward` cannot take this utterance, if it cannot."""

    @abstractmethod
    def vocabulary_layers(self) -> list[nn.Module]:
        """The layers whose parameters have a row for each token, in the order of the token ids."""


class ModelSpec(Spec, ABC):
    kind: str

    @abstractmethod
    def build(self, encoder: Encoder, tokenizer: Tokenizer) -> Model: ...


MODELS: Registry[ModelSpec] = Registry("model")
