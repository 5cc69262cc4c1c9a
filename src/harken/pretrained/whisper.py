"""Whisper's encoder, on a clip's true length or on the full window."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from harken.errors import HarkenError
from harken.pretrained.encoder import FAMILIES, PretrainedEncoder, PretrainedEncoderSpec
from harken.sequences import Padded
from harken.text.tokenizers import Tokenizer


class Whisper(PretrainedEncoder):
    """A clip longer than the window is encoded a window at a time, and the frames are joined."""

    filters: Tensor
    keeps_silence = False
    """Whether a full window's frames are all passed on, as Whisper's own decoder expects."""

    def __init__(self, network: Any, extractor: Any, spec: PretrainedEncoderSpec) -> None:
        super().__init__(network.encoder, extractor, spec)
        if extractor.feature_size != (bands := network.config.num_mel_bins):
            raise HarkenError(
                f"The feature extractor of {spec.source} makes {extractor.feature_size} bands, and its "
                f"weights take {bands}. Copy preprocessor_config.json from the Whisper that it was made from."
            )
        self.network.embed_positions.requires_grad_(False)  # They are fixed sinusoids.
        self.output_dim = network.config.d_model
        self.frame_samples = 2 * extractor.hop_length
        self.window_samples = network.config.max_source_positions * self.frame_samples
        self.frame_seconds = self.frame_samples / self.sample_rate
        if spec.window == "full":
            self.min_cost_seconds = self.window_samples / self.sample_rate
        self.register_buffer("filters", torch.tensor(extractor.mel_filters).float(), persistent=False)

    @classmethod
    def released_model(cls, spec: PretrainedEncoderSpec) -> tuple[dict[str, Any], Tokenizer]:
        """A fine-tuned model may have its language and task in its generation config."""
        config = spec.read("GenerationConfig")
        # An older config forces tokens at the first two places instead.
        forced = dict(getattr(config, "forced_decoder_ids", None) or ())
        languages, tasks = (getattr(config, table, {}) for table in ("lang_to_id", "task_to_id"))
        names = {token: name for name, token in (languages | tasks).items()}
        language = getattr(config, "language", None) or names.get(forced.get(1))
        task = getattr(config, "task", None) or names.get(forced.get(2)) or "transcribe"
        model = {"kind": "whisper", "language": language and language.strip("<|>"), "task": task}
        return model, spec.own_tokenizer()

    def convolutions(self) -> nn.Module:
        return nn.ModuleList([self.network.conv1, self.network.conv2])

    def layers(self) -> nn.ModuleList:
        return self.network.layers

    def output_lengths(self, num_samples: Tensor) -> Tensor:
        if self.keeps_silence and self.spec.window == "full":
            num_samples = num_samples + -num_samples % self.window_samples
        return -(-num_samples // self.frame_samples)

    def encode(self, inputs: Padded, seeds: Sequence[int] | None) -> Padded:
        clips = [clip.split(self.window_samples) for clip in inputs.rows()]
        windows = [window for clip in clips for window in clip]
        num_samples = torch.tensor([len(window) for window in windows])
        spectra = Padded.from_rows([self._log_mel(window) for window in windows])
        if seeds:
            seeds = [seed + i for seed, clip in zip(seeds, clips, strict=True) for i in range(len(clip))]
            # Masks are sized for the speech, not for the silence that fills the window.
            speech = Padded(spectra.data, num_samples // self.extractor.hop_length)
            masked = self.augment(speech, seeds, 2 / self.frame_seconds)
            spectra = spectra.with_data(torch.where(speech.mask[..., None], masked.data, spectra.data))
        rows = iter(Padded(self._transform(spectra), self.output_lengths(num_samples)).rows())
        return Padded.from_rows([torch.cat(list(islice(rows, len(clip)))) for clip in clips])

    def _log_mel(self, clip: Tensor) -> Tensor:
        """(frames, bands), as the feature extractor makes them, but on the device and at any length."""
        size, hop = self.extractor.n_fft, self.extractor.hop_length
        wanted = self.window_samples if self.spec.window == "full" else len(clip) + -len(clip) % (2 * hop)
        samples = functional.pad(clip, (0, min(wanted + size, self.window_samples) - len(clip)))
        with torch.autocast(clip.device.type, enabled=False):
            window = torch.hann_window(size, device=clip.device)
            power = torch.stft(samples, size, hop, window=window, return_complex=True).abs().square()
            log_mel = (power.T[: wanted // hop] @ self.filters).clamp(min=1e-10).log10()
        return (log_mel.maximum(log_mel.max() - 8) + 4) / 4

    def _transform(self, spectra: Padded) -> Tensor:
        """The network's own forward, which insists on the full window, with masks."""
        network = self.network
        hidden = spectra.with_data(functional.gelu(network.conv1(spectra.grid().mT)).mT)
        frames = Padded(functional.gelu(network.conv2(hidden.grid().mT)).mT, spectra.lengths // 2)
        states = frames.data + network.embed_positions.weight[: frames.data.shape[1]]
        states = functional.dropout(states, network.dropout, self.training)
        # Without a mask, attention can use its fastest kernel.
        mask = None if frames.lengths.min() == states.shape[1] else frames.mask[:, None, None, :]
        for layer in network.layers:
            if not (self.training and torch.rand(()) < network.layerdrop):
                states = layer(states, mask)
        return network.layer_norm(states)


FAMILIES.add("whisper", Whisper)
