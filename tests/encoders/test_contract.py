"""Lengths and padding, for every registered encoder in every variant that it has."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small import small_encoder

from harken.encoders import ENCODERS, Encoder
from harken.encoders.native import NativeEncoderSpec
from harken.errors import HarkenError
from harken.sequences import Padded
from harken.testing import check_encoder, random_inputs

KINDS = [kind for kind, spec in ENCODERS.kinds().items() if issubclass(spec, NativeEncoderSpec)]
VARIANTS = {kind: {"kind": kind} for kind in KINDS} | {
    f"{kind}-relative": {"kind": kind, "positions": "relative"}
    for kind in KINDS
    if "positions" in ENCODERS.kinds()[kind].model_fields
}
SUBSAMPLERS = [(kind, factor) for kind in ("plain", "depthwise") for factor in (1, 2, 4, 8)]
PRECOMPUTED = {"kind": "precomputed", "dim": 6, "sample_rate": 100}
every_variant = pytest.mark.parametrize("variant", VARIANTS)


@cache
def encoder_of(variant, subsampler=("depthwise", 4), precomputed=False):
    features = {"features": PRECOMPUTED} if precomputed else {}
    return small_encoder(
        **VARIANTS[variant], subsampling=subsampler[0], factor=subsampler[1], **features
    ).eval()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("subsampler", SUBSAMPLERS, ids=str)
@torch.no_grad()
def test_predicted_length_is_the_actual_one_for_every_number_of_frames(kind, subsampler):
    encoder = encoder_of(kind, subsampler, precomputed=True)
    for length in range(20):
        frames = encoder(random_inputs(encoder, [length]))
        assert (
            frames.data.shape[1] == encoder.output_lengths(torch.tensor([length])) == length // subsampler[1]
        )


def test_predicted_length_is_the_number_of_whole_windows_for_every_number_of_samples():
    features = encoder_of("conformer").features
    expected = [len(range(400, length + 1, 160)) for length in range(2000)]
    assert features.output_lengths(torch.arange(2000)).tolist() == expected


@every_variant
@settings(max_examples=15)
@given(st.sampled_from(SUBSAMPLERS), st.lists(st.integers(0, 9000), min_size=1, max_size=4))
def test_a_waveform_encodes_alike_in_any_batch(variant, subsampler, lengths):
    check_encoder(encoder_of(variant, subsampler), lengths)


@every_variant
@settings(max_examples=15)
@given(st.sampled_from(SUBSAMPLERS), st.lists(st.integers(0, 50), min_size=1, max_size=4))
def test_precomputed_frames_encode_alike_in_any_batch(variant, subsampler, lengths):
    check_encoder(encoder_of(variant, subsampler, precomputed=True), lengths)


@every_variant
@settings(max_examples=10)
@given(st.sampled_from(SUBSAMPLERS), st.lists(st.integers(0, 9000), min_size=1, max_size=4))
def test_the_packed_path_equals_the_plain_padded_one(variant, subsampler, lengths):
    encoder = encoder_of(variant, subsampler)
    inputs = random_inputs(encoder, [*lengths, 4000])
    results = []
    for path in (encoder.forward, encoder.forward_padded):
        frames = path(inputs).pack().data
        results.append([frames, *torch.autograd.grad(frames.sin().sum(), list(encoder.parameters()))])
    for packed, padded in zip(*results, strict=True):
        torch.testing.assert_close(packed, padded, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("variant", ["conformer", "transformer-relative"])
def test_the_padded_path_exports_with_lengths_as_an_input(variant):
    encoder = encoder_of(variant)

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = encoder

        def forward(self, samples, lengths):
            return self.encoder.forward_padded(Padded(samples, lengths)).grid()

    example, other = random_inputs(encoder, [8000, 8000]), random_inputs(encoder, [3000, 8000], seed=1)
    exported = torch.export.export(Plain(), (example.data, example.lengths)).module()
    expected = encoder(other).data
    actual = exported(other.data, other.lengths)[:, : expected.shape[1]]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


class Careless(Encoder):
    """Takes a mean over the whole padded width."""

    output_dim, sample_rate, frame_seconds = 1, 100, 0.01

    def output_lengths(self, num_samples):
        return num_samples

    def forward(self, inputs, seeds=None):
        samples = inputs.grid()
        return inputs.with_data((samples - samples.mean(1, keepdim=True))[..., None])


def test_an_encoder_that_sees_padding_is_caught():
    with pytest.raises(HarkenError, match="sees padding"):
        check_encoder(Careless())


def test_an_encoder_that_mispredicts_its_lengths_is_caught():
    encoder = Careless()
    encoder.output_lengths = lambda num_samples: num_samples // 2
    with pytest.raises(HarkenError, match="output_lengths predicts 26"):
        check_encoder(encoder)
