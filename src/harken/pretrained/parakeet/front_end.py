"""Parakeet's features and subsampling. Unlike Harken's own, their windows are centred on their frames."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from harken.nn import fast
from harken.nn.subsampling import Subsampler, convolve, subsample
from harken.sequences import Packed, Padded, to_device

_POWER_FLOOR = 2.0**-24
_DEVIATION_FLOOR = 1e-5
_FRAMES_IN_CACHE = 32  # On a CPU. The first convolution makes about 200 kB for each.


class CentredLogMel(nn.Module):
    """As the feature extractor makes them, but on the device and in an exported graph."""

    window: Tensor
    filters: Tensor

    def __init__(self, extractor: Any, subsampling_factor: int) -> None:
        super().__init__()
        self.hop_samples, self.fft_size = extractor.hop_length, extractor.n_fft
        self.preemphasis, self.subsampling_factor = extractor.preemphasis or 0.0, subsampling_factor
        window = torch.hann_window(extractor.win_length, periodic=False)
        self.register_buffer("window", window, persistent=False)
        self.register_buffer("filters", extractor.mel_filters.T.float().contiguous(), persistent=False)

    def output_lengths(self, num_samples: Tensor) -> Tensor:
        return num_samples // self.hop_samples

    def forward(self, waveforms: Padded) -> Padded:
        size, samples = len(self.window), waveforms.data.to(self.window.dtype)
        emphasised = samples - self.preemphasis * functional.pad(samples, (1, 0))[:, :-1]
        before = self.fft_size // 2 - (self.fft_size - size) // 2
        samples = functional.pad(waveforms.with_data(emphasised).grid(), (before, size))
        windows = Padded(samples.unfold(1, size, self.hop_samples), self.output_lengths(waveforms.lengths))
        with torch.autocast(samples.device.type, enabled=False):  # Power spectra overflow 16 bits.
            return _by_band(fast.framewise(self._log_mel, windows, self.subsampling_factor))

    def _log_mel(self, windows: Tensor) -> Tensor:
        squares = torch.view_as_real(torch.fft.rfft(windows * self.window, self.fft_size)).square()
        return ((squares[..., 0] + squares[..., 1]) @ self.filters + _POWER_FLOOR).log()


def _by_band(features: Padded) -> Padded:
    """Standardise each band over its row's own frames."""
    counts = features.mask.sum(1)[:, None, None]
    # Less its first frame, a silent band is exactly zero. Otherwise its mean's rounding would be blown up.
    shifted = features.with_data(features.data - features.data[:, :1]).grid()
    centred = features.with_data(shifted - shifted.sum(1, keepdim=True) / counts.clamp(min=1)).grid()
    deviation = (centred.square().sum(1, keepdim=True) / (counts - 1).clamp(min=1)).sqrt()
    return features.with_data(centred / (deviation + _DEVIATION_FLOOR))


class CentredSubsampler(Subsampler):
    """Each strided convolution reads a zero beyond either end of a row, so no other frame can be given.

    So a row starts `factor - 1` frames late, and whatever a stage makes outside a row is set to zero.
    """

    def output_lengths(self, num_frames: Tensor) -> Tensor:
        return (num_frames + self.factor - 1) // self.factor

    def forward(self, features: Padded) -> Packed:  # type: ignore[override]
        lengths, factor = self.output_lengths(features.lengths), self.factor
        # Each row keeps one output's worth of frames beyond its own, which parts it from the next.
        slots = Padded(self._with_margins(features), (lengths + 1) * factor)
        strip, own = slots.pack().data, slots.with_data(self._own(features)).pack().data
        spare = factor * fast.common_length(len(strip) // factor + 1, strip.device) - len(strip)
        strip, own = functional.pad(strip, (0, 0, 0, 0, 0, spare)), functional.pad(own, (0, spare))
        step = factor * (_FRAMES_IN_CACHE if strip.is_cpu else self.most_frames)
        parts = []
        for start in range(0, len(strip) - factor, step):
            image, valid = (each[start : start + step + factor - 1] for each in (strip, own))
            for stage in self._stages():
                valid = valid[1:-1:2]
                image = subsample(image, stage).where(valid[:, None], 0).unflatten(1, (-1, self._channels))
            parts.append(image.flatten(1))
        rows_before = torch.repeat_interleave(lengths)
        kept = to_device(torch.arange(len(rows_before)) + rows_before, strip.device)
        return Packed(self.projection(torch.cat(parts)).index_select(0, kept), lengths)

    def forward_padded(self, features: Padded) -> Padded:  # type: ignore[override]
        images, valid = self._with_margins(features), self._own(features)
        for stage in self._stages():
            valid = valid[:, 1:-1:2]
            images = convolve(images, stage).where(valid[..., None], 0).unflatten(2, (-1, self._channels))
        return Padded(self.projection(images.flatten(2)), self.output_lengths(features.lengths))

    @property
    def _channels(self) -> int:
        return len(self.convolutions[0].weight)  # type: ignore[arg-type]

    def _stages(self) -> list[nn.Sequential]:
        """Each ends in a ReLU."""
        ends = [place for place, layer in enumerate(self.convolutions, 1) if isinstance(layer, nn.ReLU)]
        return [self.convolutions[start:end] for start, end in pairwise([0, *ends])]

    def _with_margins(self, features: Padded) -> Tensor:
        return functional.pad(features.grid(), (0, 0, self.factor - 1, self.factor))[..., None]

    def _own(self, features: Padded) -> Tensor:
        """True where `_with_margins` has a row's own frames."""
        return functional.pad(features.mask, (self.factor - 1, self.factor))
