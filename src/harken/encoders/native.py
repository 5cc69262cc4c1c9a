"""What the Conformer, the Transformer and the LSTM share: features, subsampling, then a stack of blocks."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from harken.encoders.base import Encoder, EncoderSpec
from harken.nn.augmentation import SpecAugment
from harken.nn.compiling import run_block
from harken.nn.features import FeaturesSpec
from harken.nn.subsampling import SubsamplingSpec
from harken.sequences import Padded


class NativeEncoderSpec(EncoderSpec):
    features: FeaturesSpec = FeaturesSpec()
    spec_augment: SpecAugment | None = SpecAugment()
    subsampling: SubsamplingSpec = SubsamplingSpec()
    num_layers: PositiveInt = 4
    dim: int = Field(128, gt=0, multiple_of=2)
    dropout: float = Field(0.0, ge=0, lt=1)

    @abstractmethod
    def build_blocks(self) -> nn.Module:
        """A module from `Frames` to `Frames`, `dim` wide.

        An `nn.Sequential` can be tapped. It holds the `num_layers` blocks, and then any closing layers.
        """

    def build(self) -> "NativeEncoder":
        return NativeEncoder(self)


class NativeEncoder(Encoder):
    exports = True

    def __init__(self, spec: NativeEncoderSpec) -> None:
        super().__init__()
        spectral = spec.features.kind == "log_mel"
        self.spec = spec
        self.output_dim = spec.dim
        self.sample_rate = spec.features.sample_rate
        self.frame_seconds = spec.subsampling.factor / spec.features.frames_per_second
        self.feature_dim = None if spectral else spec.features.dim
        self.features = spec.features.build()
        self.subsampler = spec.subsampling.build(spec.features.dim, spec.dim, spectral=spectral)
        self.dropout = nn.Dropout(spec.dropout)
        self.blocks = spec.build_blocks()
        self.num_taps = spec.num_layers - 1 if isinstance(self.blocks, nn.Sequential) else 0

    def output_lengths(self, num_samples: Tensor) -> Tensor:
        return self.subsampler.output_lengths(self.features.output_lengths(num_samples))

    def calibrate(self, clips: Iterable[Tensor]) -> None:
        self.features.calibrate(clips)

    def forward(self, inputs: Padded, seeds: Sequence[int] | None = None) -> Padded:
        return self.tapped(inputs, seeds, ())[0]

    def tapped(self, inputs: Padded, seeds: Sequence[int] | None, blocks: Sequence[int]) -> list[Padded]:
        features = self.features(inputs)
        if self.training and seeds is not None and self.spec.spec_augment:
            features = self.spec.spec_augment.apply(features, seeds, self.spec.features.frames_per_second)
        frames = self.subsampler(features)
        if not len(frames.data):  # Convolutions and LSTMs refuse a batch with no frames at all.
            return [frames.pad()] * (len(blocks) + 1)
        # Under autocast the residual sums stay in fp32, so every block gets the same type.
        frames = frames.with_data(self.dropout(frames.data).to(self.subsampler.projection.weight.dtype))
        if not isinstance(self.blocks, nn.Sequential):
            return [self.blocks(frames).pad()]
        layers, tapped = list(self.blocks), []
        for number, block in enumerate(layers[: self.spec.num_layers], 1):
            frames = run_block(block, frames, self.training)
            if number in blocks:
                tapped.append(frames)
        closing = nn.Sequential(*layers[self.spec.num_layers :])
        return [closing(each).pad() for each in (*tapped, frames)]

    def forward_padded(self, inputs: Padded) -> Padded:
        """Inference with the same weights and no packing: the tests' reference, and what can be exported."""
        return self.blocks(self.subsampler.forward_padded(self.features(inputs)))
