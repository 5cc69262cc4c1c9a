"""Projectors shorten an encoder's frames and widen them to an LLM's embeddings."""

from abc import ABC, abstractmethod
from typing import Annotated

from pydantic import BeforeValidator, PositiveInt, SerializeAsAny
from torch import Tensor, nn
from torch.nn import functional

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

    @abstractmethod
    def build(self, input_dim: int, output_dim: int) -> Projector: ...


PROJECTORS: Registry[ProjectorSpec] = Registry("projector", default="stack")
AnyProjector = Annotated[SerializeAsAny[ProjectorSpec], BeforeValidator(PROJECTORS.validate)]


@PROJECTORS.register
class StackSpec(ProjectorSpec):
    kind: str = "stack"
    factor: PositiveInt = 5
    hidden_dim: PositiveInt = 2048

    def build(self, input_dim: int, output_dim: int) -> Projector:
        return Windows(input_dim, self.hidden_dim, output_dim, self.factor, context=0)


@PROJECTORS.register
class ConvSpec(StackSpec):
    kind: str = "conv"
    context: PositiveInt = 2
    """The frames that each window also reads on either side."""

    def build(self, input_dim: int, output_dim: int) -> Projector:
        return Windows(input_dim, self.hidden_dim, output_dim, self.factor, self.context)


class Windows(Projector):
    """A convolution with a stride of `factor`, then ReLU and a linear layer. A partial stride is dropped.

    With no context the windows do not overlap, and this is SLAM-ASR's frame stacking with an MLP.
    """

    def __init__(self, input_dim: int, hidden_dim: int, output_dim: int, factor: int, context: int) -> None:
        super().__init__()
        self.factor, self.context = factor, context
        self.input = nn.Linear((factor + 2 * context) * input_dim, hidden_dim)
        self.output = nn.Linear(hidden_dim, output_dim)

    def output_lengths(self, num_frames: Tensor) -> Tensor:
        return num_frames // self.factor

    def forward(self, frames: Padded) -> Padded:
        # The extra stride leaves a window to take even when every row is shorter than one.
        grid = functional.pad(frames.grid(), (0, 0, self.context, self.context + self.factor))
        windows = grid.unfold(1, self.factor + 2 * self.context, self.factor).transpose(2, 3).flatten(2)
        packed = Padded(windows, self.output_lengths(frames.lengths)).pack()
        return packed.with_data(self.output(self.input(packed.data).relu())).pad()
