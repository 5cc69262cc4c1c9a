import math

import numpy as np
import pytest
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st

from harken.nn.attention import RelativePositions, rotate
from harken.nn.augmentation import SpecAugment
from harken.nn.blocks import BidirectionalLstm
from harken.nn.features import FeaturesSpec
from harken.nn.subsampling import SubsamplingSpec
from harken.sequences import Padded


def test_log_mel_equals_torchaudios():
    samples = 0.1 * torch.randn(8000, generator=torch.Generator().manual_seed(0))
    mel = torchaudio.transforms.MelSpectrogram(
        16000, 512, 400, 160, n_mels=80, center=False, mel_scale="slaney"
    )
    expected = mel(torch.nn.functional.pad(samples, (56, 56))).T.log()  # It centres 400 samples in 512.
    expected -= expected.mean(0)
    (actual,) = FeaturesSpec().build()(Padded.from_rows([samples])).rows()
    torch.testing.assert_close(actual, expected / expected.square().mean().sqrt(), rtol=5e-3, atol=1e-3)


@pytest.mark.parametrize("factor", [2, 4, 8])
def test_subsampling_reads_every_frame_including_the_remainder(factor):
    subsampler = SubsamplingSpec(kind="plain", factor=factor, channels=2).build(4, 2, spectral=True)
    for weight in subsampler.parameters():
        torch.nn.init.ones_(weight)
    for length in range(factor, 3 * factor):
        frames = torch.ones(length, 4, requires_grad=True)
        subsampler(Padded.from_rows([frames])).data.sum().backward()
        assert frames.grad.all()


def test_rotary_scores_depend_on_distance_alone():
    query, key = torch.randn(2, 1, 1, 8)

    def score(here, there):
        return float((rotate(torch.tensor([here]), query)[0] * rotate(torch.tensor([there]), key)[0]).sum())

    assert score(3, 1) == pytest.approx(score(52, 50), abs=1e-4)
    assert score(3, 1) != pytest.approx(score(3, 2), abs=1e-4)


@pytest.mark.parametrize("width", [1, 2, 5])
@torch.no_grad()
def test_relative_bias_equals_its_definition(width):
    layer = RelativePositions(dim=8, num_heads=2)
    layer.position_bias.normal_()
    queries = torch.randn(1, width, 2, 4)
    bias = layer(queries)
    for i, j in np.ndindex(width, width):
        angles = torch.tensor([(i - j) / 10000 ** (k / 8) for k in range(0, 8, 2)])
        key = layer.projection(torch.cat([angles.sin(), angles.cos()])).view(2, 4)
        expected = ((queries[0, i] + layer.position_bias) * key).sum(-1) / math.sqrt(4)
        torch.testing.assert_close(bias[0, :, i, j], expected)


@pytest.mark.parametrize("lengths", [[5, 2, 7, 1], [3, 0, 4], [6]])
def test_an_lstm_row_starts_and_ends_at_its_own_frames(lengths):
    layer = BidirectionalLstm(6)
    frames = Padded.from_rows([torch.randn(length, 6) for length in lengths])
    for outputs in (layer.run_packed(frames.data, frames.lengths), layer.run_dense(frames.data, frames.mask)):
        for row, output in zip(frames.rows(), frames.with_data(outputs).rows(), strict=True):
            if len(row):
                torch.testing.assert_close(output, layer.lstm(row)[0])


@given(st.lists(st.integers(0, 300), min_size=1, max_size=4), st.integers(0, 2**63 - 1))
def test_masks_follow_the_seed_and_not_the_batch(lengths, seed):
    augment = SpecAugment(time_masks_per_second=5, time_mask_seconds=2)
    rows = [torch.ones(length, 20) for length in lengths]
    seeds = [seed // (index + 1) for index in range(len(rows))]
    together = augment.apply(Padded.from_rows(rows), seeds, 100).rows()
    for row, own_seed, masked in zip(rows, seeds, together, strict=True):
        assert torch.equal(augment.apply(Padded.from_rows([row]), [own_seed], 100).data[0], masked)


def test_a_time_mask_longer_than_the_clip_hides_only_its_share():
    augment = SpecAugment(frequency_masks=0, time_masks_per_second=5, time_mask_seconds=1, time_share=0.25)
    masked = augment.apply(Padded.from_rows([torch.ones(20, 4)] * 100), range(100), 100)
    assert set((masked.data[..., 0] == 0).sum(1).tolist()) == {0, 1, 2, 3, 4, 5}
