"""Front ends: from an encoder's input to normalised feature frames."""

from typing import Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from harken.errors import HarkenError
from harken.sequences import Padded
from harken.spec import Spec


class FeaturesSpec(Spec):
    kind: Literal["log_mel", "precomputed"] = "log_mel"
    dim: PositiveInt = 80
    """Mel bands, or the width of precomputed frames."""
    sample_rate: PositiveInt = 16000
    """Input steps a second: samples, or precomputed frames."""
    window_seconds: PositiveFloat = 0.025
    hop_seconds: PositiveFloat = 0.01

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.kind == "log_mel" and not 1 / self.sample_rate <= self.hop_seconds <= self.window_seconds:
            raise ValueError(
                f"hop_seconds={self.hop_seconds} must lie between one sample and "
                f"window_seconds={self.window_seconds}."
            )
        return self

    @property
    def frames_per_second(self) -> float:
        return 1 / self.hop_seconds if self.kind == "log_mel" else self.sample_rate

    def build(self) -> "LogMel | Precomputed":
        return LogMel(self) if self.kind == "log_mel" else Precomputed(self)


class LogMel(nn.Module):
    """Log-mel frames. Every window lies wholly inside its clip, so none sees padding."""

    window: Tensor
    filters: Tensor

    def __init__(self, spec: FeaturesSpec) -> None:
        super().__init__()
        self.window_samples = round(spec.window_seconds * spec.sample_rate)
        self.hop_samples = round(spec.hop_seconds * spec.sample_rate)
        self.fft_size = 1 << (self.window_samples - 1).bit_length()
        self.register_buffer("window", torch.hann_window(self.window_samples), persistent=False)
        self.register_buffer("filters", _mel_filters(self.fft_size, spec), persistent=False)

    def output_lengths(self, num_samples: Tensor) -> Tensor:
        return (num_samples - self.window_samples + self.hop_samples).clamp(min=0) // self.hop_samples

    def forward(self, waveforms: Padded) -> Padded:
        # Power spectra overflow 16 bits.
        with torch.autocast(waveforms.data.device.type, enabled=False):
            # The extra window leaves a frame to compute even when every clip is shorter than one.
            samples = functional.pad(waveforms.data.to(self.window.dtype), (0, self.window_samples))
            windows = samples.unfold(1, self.window_samples, self.hop_samples) * self.window
            squares = torch.view_as_real(torch.fft.rfft(windows, self.fft_size)).square()
            power = squares[..., 0] + squares[..., 1]
            log_mel = (power @ self.filters + _POWER_FLOOR).log()
            return _normalize(Padded(log_mel, self.output_lengths(waveforms.lengths)))


class Precomputed(nn.Module):
    """Frames that another program made."""

    def __init__(self, spec: FeaturesSpec) -> None:
        super().__init__()

    def output_lengths(self, num_frames: Tensor) -> Tensor:
        return num_frames

    def forward(self, frames: Padded) -> Padded:
        return _normalize(frames)


_POWER_FLOOR = 1e-8  # About the quantisation noise of 16-bit audio.
_VARIANCE_FLOOR = 1e-3


def _normalize(features: Padded) -> Padded:
    """Centre each dimension and scale the whole, by each utterance's own valid frames.

    One scale serves all dimensions: a scale for each would blow up the empty bands of telephone speech.
    """
    counts = features.mask.sum(1).clamp(min=1)[:, None, None]
    centred = features.with_data(features.data - features.grid().sum(1, keepdim=True) / counts).grid()
    variance = centred.square().mean(2, keepdim=True).sum(1, keepdim=True) / counts
    return features.with_data(centred * (variance + _VARIANCE_FLOOR).rsqrt())


def _mel_filters(fft_size: int, spec: FeaturesSpec) -> Tensor:
    try:
        from torchaudio.functional import melscale_fbanks
    except (ImportError, OSError) as error:
        raise HarkenError(
            f"torchaudio cannot be loaded beside torch {torch.__version__}: {error}. The two must come from "
            "the same build. Run `pip install --force-reinstall torch torchaudio`."
        ) from None
    nyquist = spec.sample_rate / 2
    return melscale_fbanks(fft_size // 2 + 1, 0.0, nyquist, spec.dim, spec.sample_rate, mel_scale="slaney")
