"""Front ends: from an encoder's input to normalised feature frames."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from harken.errors import HarkenError
from harken.nn import fast
from harken.nn.augmentation import other_view
from harken.sequences import Padded, to_device
from harken.spec import Spec

_POWER_FLOOR = 1e-8  # About the quantisation noise of 16-bit audio.
_VARIANCE_FLOOR = 1e-3
_KALDI_FLOOR = torch.finfo(torch.float32).eps
_KALDI_PREEMPHASIS = 0.97
_KALDI_MARGINS_HZ = 20.0, 400.0  # Above 0, and below half the sample rate.


class FeaturesSpec(Spec):
    kind: Literal["log_mel", "fbank", "precomputed"] = "log_mel"
    """`fbank` is Kaldi's log-mel, as sherpa-onnx computes it."""
    dim: PositiveInt = 80
    """Mel bands, or the width of precomputed frames."""
    sample_rate: PositiveInt = 16000
    """Input steps a second: samples, or precomputed frames."""
    window_seconds: PositiveFloat = 0.025
    hop_seconds: PositiveFloat = 0.01
    normalization: Literal["utterance", "global"] = "utterance"
    """Whose mean and variance are taken out: each utterance's own, or the training set's."""
    gain_db: NonNegativeFloat = 0.0
    """In training, a clip's level moves up or down by at most this. `global` does not take the level out."""

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.is_spectral and not 1 / self.sample_rate <= self.hop_seconds <= self.window_seconds:
            raise ValueError(
                f"hop_seconds={self.hop_seconds} must lie between one sample and "
                f"window_seconds={self.window_seconds}."
            )
        if self.gain_db and not self.is_spectral:
            raise ValueError("gain_db needs samples, and these features are precomputed. Set it to 0.")
        return self

    @property
    def is_spectral(self) -> bool:
        return self.kind != "precomputed"

    @property
    def frames_per_second(self) -> float:
        return 1 / self.hop_seconds if self.is_spectral else self.sample_rate

    def build(self, subsampling_factor: int = 1) -> "Features":
        if not self.is_spectral:
            return Features(self)
        return (Fbank if self.kind == "fbank" else LogMel)(self, subsampling_factor)


class Features(nn.Module):
    """Normalises frames that another program made, or that a subclass computes."""

    window_samples, hop_samples, lead_samples = 1, 1, 0
    """Frame t reads a window of input steps, which starts at `t * hop_samples - lead_samples`."""
    floor: float | None = None
    """What `raw` gives for digital silence."""

    def __init__(self, spec: FeaturesSpec) -> None:
        super().__init__()
        self.gain_db = spec.gain_db
        self.statistics = GlobalStatistics(spec.dim) if spec.normalization == "global" else None

    def output_lengths(self, num_samples: Tensor) -> Tensor:
        return num_samples

    def raw(self, inputs: Padded) -> Padded:
        return inputs

    def forward(self, inputs: Padded, seeds: Sequence[int] | None = None) -> Padded:
        if self.gain_db and seeds is not None:
            draws = [np.random.default_rng([min(seed, other_view(seed)), 3]).uniform(-1, 1) for seed in seeds]
            gains = 10 ** (self.gain_db / 20 * torch.tensor(draws))
            inputs = inputs.with_data(inputs.data * to_device(gains, inputs.device)[:, None])
        return self.normalize(self.raw(inputs))

    def normalize(self, raw: Padded) -> Padded:
        return (self.statistics or by_utterance)(raw)

    def silence(self) -> Tensor | None:
        """A frame of digital silence, if that is the same in every clip."""
        if self.floor is None or not self.statistics:
            return None
        return self.statistics.scale(self.floor)

    def calibrate(self, clips: Iterable[Tensor]) -> None:
        if self.statistics:
            self.statistics.fit(self.raw(Padded.from_rows([clip])).rows()[0] for clip in clips)


class LogMel(Features):
    """Log-mel frames. Every window lies wholly inside its clip, so none sees padding."""

    window: Tensor
    filters: Tensor
    floor = math.log(_POWER_FLOOR)

    def __init__(self, spec: FeaturesSpec, subsampling_factor: int) -> None:
        super().__init__(spec)
        self.subsampling_factor = subsampling_factor
        self.window_samples = round(spec.window_seconds * spec.sample_rate)
        self.hop_samples = round(spec.hop_seconds * spec.sample_rate)
        self.fft_size = 1 << (self.window_samples - 1).bit_length()
        window, filters = self._window_and_filters(spec)
        self.register_buffer("window", window, persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    def output_lengths(self, num_samples: Tensor) -> Tensor:
        return (num_samples - self.window_samples + self.hop_samples).clamp(min=0) // self.hop_samples

    def raw(self, waveforms: Padded) -> Padded:
        samples = self._extend(waveforms.data.to(self.window.dtype), waveforms.lengths)
        lengths = self.output_lengths(waveforms.lengths)
        windows = Padded(samples.unfold(1, self.window_samples, self.hop_samples), lengths)
        with torch.autocast(samples.device.type, enabled=False):  # Power spectra overflow 16 bits.
            return fast.framewise(self._log_mel, windows, self.subsampling_factor)

    def _window_and_filters(self, spec: FeaturesSpec) -> tuple[Tensor, Tensor]:
        return torch.hann_window(self.window_samples), _mel_filters(self.fft_size, spec)

    def _extend(self, samples: Tensor, lengths: Tensor) -> Tensor:
        """The extra window leaves a frame to compute even when every clip is shorter than one."""
        return functional.pad(samples, (0, self.window_samples))

    def _log_mel(self, windows: Tensor) -> Tensor:
        return (self._mel_power(windows * self.window) + _POWER_FLOOR).log()

    def _mel_power(self, tapered: Tensor) -> Tensor:
        squares = torch.view_as_real(torch.fft.rfft(tapered, self.fft_size)).square()
        return (squares[..., 0] + squares[..., 1]) @ self.filters


class Fbank(LogMel):
    """Kaldi's, with sherpa-onnx's defaults: no dither, and each clip mirrored at its ends."""

    floor = math.log(_KALDI_FLOOR)

    def __init__(self, spec: FeaturesSpec, subsampling_factor: int) -> None:
        super().__init__(spec, subsampling_factor)
        self.lead_samples = self.window_samples // 2 - self.hop_samples // 2

    def output_lengths(self, num_samples: Tensor) -> Tensor:
        return (num_samples + self.hop_samples // 2) // self.hop_samples

    def _window_and_filters(self, spec: FeaturesSpec) -> tuple[Tensor, Tensor]:
        """Povey's window, and triangles that are straight on the mel scale."""
        window = torch.hann_window(self.window_samples, periodic=False, dtype=torch.float64) ** 0.85
        nyquist, (above, below) = spec.sample_rate / 2, _KALDI_MARGINS_HZ
        lowest, highest = np.log1p(np.array([above, nyquist - below]) / 700)
        bins = np.log1p(np.linspace(0, nyquist, self.fft_size // 2 + 1) / 700)
        places = (bins - lowest) / (highest - lowest) * (spec.dim + 1)
        filters = (1 - abs(places[:, None] - np.arange(1, spec.dim + 1))).clip(min=0)
        return window.float(), torch.from_numpy(filters).float()

    def _extend(self, samples: Tensor, lengths: Tensor) -> Tensor:
        lead, device = self.lead_samples, samples.device
        extended = functional.pad(samples, (lead, self.window_samples))
        ends = to_device(lengths.clamp(min=1), device)[:, None]
        before = torch.arange(-lead, 0, device=device).expand(ends.shape[0], -1)
        outside = torch.cat([before, ends + torch.arange(self.window_samples - 1, device=device)], 1)
        turned = outside - outside // (2 * ends) * (2 * ends)  # A very short clip is mirrored many times.
        inside = torch.minimum(turned, 2 * ends - 1 - turned)
        return extended.scatter(1, outside + lead, extended.gather(1, inside + lead))

    def _log_mel(self, windows: Tensor) -> Tensor:
        # The window is 0 at its first sample. Leaving that one out changes only the phase.
        emphasized = windows[..., 1:].sub(windows[..., :-1], alpha=_KALDI_PREEMPHASIS)
        centred = emphasized - (1 - _KALDI_PREEMPHASIS) * windows.mean(-1, keepdim=True)
        return self._mel_power(centred * self.window[1:]).clamp(min=_KALDI_FLOOR).log()


def by_utterance(features: Padded) -> Padded:
    """Centre each dimension and scale the whole, by each utterance's own valid frames.

    One scale serves all dimensions: a scale for each would blow up the empty bands of telephone speech.
    """
    counts = features.mask.sum(1).clamp(min=1)[:, None, None]
    centred = features.with_data(features.data - features.grid().sum(1, keepdim=True) / counts).grid()
    variance = centred.square().mean(2, keepdim=True).sum(1, keepdim=True) / counts
    return features.with_data(centred * (variance + _VARIANCE_FLOOR).rsqrt())


class GlobalStatistics(nn.Module):
    """The training set's mean and variance in each dimension. They are saved with the model."""

    mean: Tensor
    variance: Tensor
    num_frames: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("variance", torch.ones(dim))
        self.register_buffer("num_frames", torch.tensor(0))

    def fit(self, clips: Iterable[Tensor]) -> None:
        """Only once: weights that were trained on one scale mean nothing on another."""
        if self.num_frames:
            return
        sums = torch.zeros(2, len(self.mean), dtype=torch.float64)
        for frames in clips:
            sums += torch.stack([frames.double().sum(0), frames.double().square().sum(0)])
            self.num_frames += len(frames)
        if self.num_frames:
            mean, mean_square = sums / self.num_frames
            self.mean.copy_(mean)
            self.variance.copy_(mean_square - mean.square())

    def forward(self, features: Padded) -> Padded:
        return features.with_data(self.scale(features.data))

    def scale(self, frames: Tensor | float) -> Tensor:
        return (frames - self.mean) * (self.variance + _VARIANCE_FLOOR).rsqrt()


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
