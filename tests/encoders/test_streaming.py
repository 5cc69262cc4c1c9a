"""Encoders that stream: the step against the masked whole, the masks against their definition, and Kaldi."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small import babble, final_weights, small_encoder
from streaming import FBANK, streaming_encoder

from harken.errors import HarkenError
from harken.nn.attention import Chunks
from harken.nn.augmentation import other_view
from harken.sequences import Padded
from harken.testing import check_encoder, check_streaming, random_inputs

VARIANTS = {
    "conformer": {},
    "relative": {"positions": "relative", "convolution_norm": "batch", "factor": 8},
    "transformer": {"kind": "transformer", "features": FBANK | {"kind": "log_mel"}, "factor": 2},
    "lstm": {"kind": "lstm", "factor": 8},
    "no-past": {"chunks": {"left_seconds": 0}, "kernel_size": 1},
    "precomputed": {"features": FBANK | {"kind": "precomputed", "dim": 6, "sample_rate": 100}, "factor": 1},
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)


@cache
def encoder_of(variant):
    return streaming_encoder(**VARIANTS[variant]).eval()


@every_variant
@settings(max_examples=6)
@given(st.integers(1, 12), st.floats(0, 1), st.integers(0, 100))
def test_a_stream_equals_the_masked_whole_however_it_is_cut(variant, chunk_frames, seconds, seed):
    encoder = encoder_of(variant)
    check_streaming(encoder, chunk_frames, round(seconds * encoder.sample_rate), tolerance=2e-5, seed=seed)


@every_variant
@torch.no_grad()
def test_chunks_depend_on_no_batch_mate_and_one_long_chunk_is_the_whole(variant):
    encoder = encoder_of(variant)
    inputs = random_inputs(encoder, [round(seconds * encoder.sample_rate) for seconds in (0.9, 0, 0.4)])
    for row, batched in zip(inputs.rows(), encoder.in_chunks(inputs, 3).rows(), strict=True):
        alone = encoder.in_chunks(Padded.from_rows([row]), 3).data[0]
        torch.testing.assert_close(batched, alone, rtol=0, atol=1e-4)
    for whole in (encoder.in_chunks(inputs, 1000), encoder.forward_padded(inputs)):
        torch.testing.assert_close(whole.pack().data, encoder(inputs).pack().data, rtol=0, atol=1e-4)


@every_variant
@torch.no_grad()
def test_later_audio_changes_no_earlier_chunk(variant):
    encoder = encoder_of(variant)
    inputs, other = (random_inputs(encoder, [2 * encoder.sample_rate], seed) for seed in (0, 1))
    kept = round(9 * encoder.frame_seconds * encoder.sample_rate) + encoder.sample_rate // 100 * bool(
        not encoder.feature_dim
    )
    other.data[:, :kept] = inputs.data[:, :kept]
    before, after = (encoder.in_chunks(each, 4).data[0] for each in (inputs, other))
    torch.testing.assert_close(before[:8], after[:8], rtol=0, atol=1e-6)
    assert not torch.allclose(before[8:12], after[8:12], atol=1e-3)


def test_a_frame_sees_its_chunk_and_the_left_context():
    assert Chunks(torch.tensor([2]), left=1).visible(5)[0].int().tolist() == [
        [1, 1, 0, 0, 0],
        [1, 1, 0, 0, 0],
        [0, 1, 1, 1, 0],
        [0, 1, 1, 1, 0],
        [0, 0, 0, 1, 1],
    ]


@torch.no_grad()
def test_the_state_does_not_grow():
    encoder, sizes = encoder_of("conformer"), set()
    state = encoder.step(torch.zeros(20_000), encoder.start(4))[1]
    for _ in range(20):
        state = encoder.step(torch.zeros(2560), state)[1]
        sizes.add((len(state.pending), int(state.seen), *(x.shape for block in state.blocks for x in block)))
    assert len(sizes) == 1


def test_training_draws_every_chunk_size_from_the_seeds_alone():
    encoder = streaming_encoder(spec_augment=None, features=FBANK | {"gain_db": 10})
    sizes = [encoder.spec.chunks.draw(seed, 0.08) for seed in range(0, 2000, 2)]
    assert {size for size in sizes if size < 1000} == set(range(1, 17))
    assert np.mean(np.array(sizes) > 1000) == pytest.approx(0.3, abs=0.05)
    inputs = random_inputs(encoder, [16000, 12000, 14000])
    together = encoder(inputs, [2, 4, 6]).rows()
    for row, seed in enumerate([2, 4, 6]):
        torch.testing.assert_close(
            encoder(inputs.select([row]), [other_view(seed)]).data[0], together[row], rtol=0, atol=1e-4
        )


def test_an_encoder_that_looks_ahead_or_holds_back_is_caught():
    encoder = streaming_encoder()
    encoder.in_chunks = lambda inputs, _: encoder(inputs)
    with pytest.raises(HarkenError, match="encodes a stream differently"):
        check_encoder(encoder)
    encoder.start = lambda _: torch.zeros(0)
    encoder.step = lambda more, held, last=False: (
        encoder(Padded.from_rows([held])).data[0] if last else torch.zeros(0, 16),
        torch.cat([held, more]),
    )
    with pytest.raises(HarkenError, match="until the last step"):
        check_streaming(encoder)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [({"streaming": True}, "normalization=global"), ({"chunks": {"left_seconds": 3}}, "streaming=true")],
)
def test_settings_that_cannot_stream_name_the_remedy(given, remedy):
    with pytest.raises((HarkenError, ValueError), match=remedy):
        small_encoder(**given)


@pytest.mark.parametrize("rate", [16000, 8000])
@pytest.mark.parametrize("length", [0, 50, 100, 333, 4000])
def test_fbank_is_kaldis(rate, length):
    kaldi = pytest.importorskip("kaldi_native_fbank")
    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.frame_opts.snip_edges, options.frame_opts.samp_freq = 0, False, rate
    options.mel_opts.num_bins, options.mel_opts.high_freq = 40, -400
    clip, reference = babble(1)[6000:][:length] + 0.01, kaldi.OnlineFbank(options)
    clip[2000:3000] = 0
    reference.accept_waveform(rate, clip.tolist())
    reference.input_finished()
    expected = np.reshape([reference.get_frame(row) for row in range(reference.num_frames_ready)], (-1, 40))
    features = small_encoder(features={"kind": "fbank", "dim": 40, "sample_rate": rate}).features
    found = features.raw(Padded.from_rows([torch.from_numpy(clip), torch.ones(5000)])).rows()[0]
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_streaming_run_resumes_exactly_and_scores_live(train, harken_cli, tmp_path):
    settings = "recipe=transducer", "encoder.streaming=true", "model.loss=pruned", "checkpoint.every_steps=2"
    settings += "model.predictor.dim=16", "model.joiner_dim=16"
    assert train(*settings).status == 0
    unbroken = final_weights(tmp_path / "run")
    max((tmp_path / "run/checkpoints").iterdir()).unlink()
    (tmp_path / "run/results.json").unlink()
    assert train(*settings).status == 0
    torch.testing.assert_close(final_weights(tmp_path / "run"), unbroken, rtol=0, atol=0)
    outcome = harken_cli("evaluate", tmp_path / "run", tmp_path / "test.jsonl", "--chunk-ms", 320, "--json")
    assert '"chunk_ms": 320.0, "latency_ms"' in outcome.out
