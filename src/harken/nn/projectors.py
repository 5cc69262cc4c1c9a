"""Projectors shorten an encoder's frames and widen them to an LLM's embeddings."""

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar, Self

import torch
from pydantic import BeforeValidator, PositiveInt, SerializeAsAny, model_validator
from torch import Tensor, nn
from torch.nn import functional

from harken.nn.attention import sinusoids
from harken.registry import Registry
from harken.sequences import Padded
from harken.spec import Spec


class Projector(nn.Module, ABC):
    """A row's output never depends on its batch mates."""

    @abstractmethod
    def output_lengths(self, num_frames: Tensor) -> Tensor: ...

    @abstractmethod
    def forward(self, frames: Padded) -> Padded: ...


class ProjectorSpec(Spec, ABC):
    kind: str
    for_long_frames: ClassVar[dict[str, int]] = {}
    """The defaults for frames of 80 ms. Shortened as much as those of 20 ms, they would be too few."""

    @abstractmethod
    def build(self, input_dim: int, output_dim: int) -> Projector: ...


PROJECTORS: Registry[ProjectorSpec] = Registry("projector", default="stack")
AnyProjector = Annotated[SerializeAsAny[ProjectorSpec], BeforeValidator(PROJECTORS.validate)]


@PROJECTORS.register
class StackSpec(ProjectorSpec):
    kind: str = "stack"
    factor: PositiveInt = 5
    hidden_dim: PositiveInt = 2048
    for_long_frames: ClassVar[dict[str, int]] = {"factor": 1}

    def build(self, input_dim: int, output_dim: int) -> Projector:
        return Windows(input_dim, self.hidden_dim, output_dim, self.factor, context=0)


@PROJECTORS.register
class ConvSpec(StackSpec):
    kind: str = "conv"
    context: PositiveInt = 2
    """The frames that each window also reads on either side."""

    def build(self, input_dim: int, output_dim: int) -> Projector:
        return Windows(input_dim, self.hidden_dim, output_dim, self.factor, self.context)


@PROJECTORS.register
class LinearSpec(ProjectorSpec):
    kind: str = "linear"
    factor: PositiveInt = 5
    for_long_frames: ClassVar[dict[str, int]] = {"factor": 1}

    def build(self, input_dim: int, output_dim: int) -> Projector:
        return Windows(input_dim, None, output_dim, self.factor, context=0)


@PROJECTORS.register
class QFormerSpec(ProjectorSpec):
    kind: str = "qformer"
    window: PositiveInt | None = 20
    """The frames that each set of queries reads. Unset, one set reads the whole clip."""
    num_queries: PositiveInt = 4
    num_layers: PositiveInt = 2
    hidden_dim: PositiveInt = 512
    num_heads: PositiveInt = 8
    for_long_frames: ClassVar[dict[str, int]] = {"window": 5}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_dim % self.num_heads:
            raise ValueError(f"hidden_dim={self.hidden_dim} is no multiple of num_heads={self.num_heads}.")
        return self

    def build(self, input_dim: int, output_dim: int) -> Projector:
        return QFormer(input_dim, output_dim, self)


class Windows(Projector):
    """A convolution with a stride of `factor`, then ReLU and a linear layer. A partial stride is dropped.

    With no context the windows do not overlap, and this is SLAM-ASR's frame stacking with an MLP. With no
    `hidden_dim` it is the convolution alone.
    """

    def __init__(
        self, input_dim: int, hidden_dim: int | None, output_dim: int, factor: int, context: int
    ) -> None:
        super().__init__()
        self.factor, self.context = factor, context
        self.input = nn.Linear((factor + 2 * context) * input_dim, hidden_dim or output_dim)
        self.output = nn.Linear(hidden_dim, output_dim) if hidden_dim else None

    def output_lengths(self, num_frames: Tensor) -> Tensor:
        return num_frames // self.factor

    def forward(self, frames: Padded) -> Padded:
        # The extra stride leaves a window to take even when every row is shorter than one.
        grid = functional.pad(frames.grid(), (0, 0, self.context, self.context + self.factor))
        windows = grid.unfold(1, self.factor + 2 * self.context, self.factor).transpose(2, 3).flatten(2)
        packed = Padded(windows, self.output_lengths(frames.lengths)).pack()
        hidden = self.input(packed.data)
        return packed.with_data(self.output(hidden.relu()) if self.output else hidden).pad()


class QFormer(Projector):
    """BLIP-2's: learned queries attend to each other and to a window of frames. The last may be partial."""

    def __init__(self, input_dim: int, output_dim: int, spec: QFormerSpec) -> None:
        super().__init__()
        self.window, dim = spec.window, spec.hidden_dim
        self.input = nn.Sequential(nn.Linear(input_dim, dim), nn.LayerNorm(dim))
        self.queries = nn.Parameter(torch.randn(spec.num_queries, dim))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(dim, spec.num_heads, 4 * dim, 0.0, "gelu", batch_first=True)
            for _ in range(spec.num_layers)
        )
        self.output = nn.Linear(dim, output_dim)

    def output_lengths(self, num_frames: Tensor) -> Tensor:
        num_windows = -(-num_frames // self.window) if self.window else num_frames.clamp(max=1)
        return num_windows * len(self.queries)

    def forward(self, frames: Padded) -> Padded:
        window = self.window or max(1, frames.width)
        count = max(1, -(-frames.width // window))
        extra = count * window - frames.width
        windows = self.input(functional.pad(frames.grid(), (0, 0, 0, extra))).unflatten(1, (count, window))
        dim, positions = windows.shape[-1], torch.arange(window, device=windows.device)
        windows = (windows + sinusoids(positions, dim)[:, :dim]).flatten(0, 1)
        valid = functional.pad(frames.mask, (0, extra)).reshape(-1, window).clone()
        valid[:, 0] = True  # A window of nothing but padding would give NaN.
        states = self.queries.expand(len(windows), -1, -1)
        for layer in self.layers:
            states = layer(states, windows, memory_key_padding_mask=~valid)
        values = self.output(states).unflatten(0, (len(frames), count)).flatten(1, 2)
        return Padded(values, self.output_lengths(frames.lengths))
