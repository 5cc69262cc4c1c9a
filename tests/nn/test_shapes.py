"""Filling and compiling, with a CPU in the place of a GPU."""

import copy

import pytest
import torch
from small import batch_for, small_encoder, small_model
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from harken.nn.fast import (
    COMPILED,
    FILLED,
    FUSED_CONVOLUTIONS,
    KERNELS,
    VARIABLE_LENGTH,
    compiling,
    gpu,
    shapes,
)
from harken.sequences import Padded
from harken.testing import random_inputs

BATCHES = [9000, 5000, 7000], [12000, 300], [20000, 9000, 4000, 9000, 15000]
STREAMING = {"streaming": True, "features": {"kind": "fbank", "normalization": "global"}}


@pytest.fixture(autouse=True)
def turn_on(monkeypatch):
    def turn_on(*paths):
        monkeypatch.setitem(shapes.FRAMES_AT_A_TIME, "cpu", 128)
        monkeypatch.setattr(shapes, "_plans", lambda device: True)
        for path in paths:
            monkeypatch.setattr(path, "on", True)
            monkeypatch.setattr(path, "device_type", "cpu")

    monkeypatch.setattr(KERNELS, "on", False)
    return turn_on


def results(model, lengths):
    """All that a step leaves behind: the loss, the count of blanks, gradients and running statistics."""
    model = copy.deepcopy(model)
    loss = model(batch_for(model, lengths, [[1, 2] if length > 1000 else [] for length in lengths]))
    return loss.sum, loss.blanks, torch.autograd.grad(loss.sum, [*model.parameters()]), [*model.buffers()]


@pytest.mark.parametrize("lengths", BATCHES)
@pytest.mark.parametrize(
    "settings",
    [
        {"factor": 1},
        {"convolution_norm": "batch"},
        {"factor": 8, "positions": "relative"},
        {"kind": "transformer"},
        STREAMING,
    ],
    ids=str,
)
def test_filling_changes_no_loss_gradient_or_statistic(turn_on, settings, lengths):
    model = small_model(**settings).double()
    expected = results(model, lengths)
    turn_on(FILLED)
    torch.testing.assert_close(results(model, lengths), expected, rtol=1e-5, atol=1e-5)


def test_spare_rows_and_spare_width_change_nothing_either(turn_on):
    model = small_model("transformer", subsampling="plain").double()
    expected = results(model, BATCHES[0])
    turn_on(FILLED, VARIABLE_LENGTH)
    with torch.autocast("cpu"):  # It leaves fp64 alone.
        torch.testing.assert_close(results(model, BATCHES[0]), expected, rtol=1e-5, atol=1e-5)


def test_unlike_batches_meet_one_shape(turn_on, monkeypatch):
    def attention(queries, keys, values, starts, _starts, width, _width, **options):
        seen[-1].add(("attention", queries.shape, starts.shape, width))
        assert starts.diff().max() <= width
        assert starts[-1] == len(queries)
        return values

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket.__name__ in ("convolution", "_fft_r2c", "mm", "addmm"):
                seen[-1].add((function, *(each.shape for each in args if isinstance(each, torch.Tensor))))
            return function(*args, **kwargs or {})

    turn_on(FILLED, VARIABLE_LENGTH)
    monkeypatch.setattr(gpu.varlen, "varlen_attn", attention)
    monkeypatch.setattr(shapes, "_LEAST_WIDTH", 64)
    model, seen = small_model(), []
    for lengths in BATCHES:
        seen.append(set())
        with torch.autocast("cpu"), Shapes():
            model.ctc_log_probs(random_inputs(model.encoder, lengths))
    assert len({kind for kind, *_ in seen[0]}) == 5
    assert seen[0] == seen[1] == seen[2]


@pytest.mark.parametrize("settings", [{"convolution_norm": "batch"}, STREAMING], ids=["whole", "chunks"])
def test_one_compiled_graph_serves_every_block_and_shape(turn_on, monkeypatch, settings):
    torch.compiler.reset()
    monkeypatch.setattr(compiling, "BACKEND", counter := CompileCounterWithBackend("eager"))
    compiling._compile.cache_clear()
    model = small_model(**settings).double()
    expected = [results(model, lengths) for lengths in BATCHES]
    turn_on(FILLED, FUSED_CONVOLUTIONS, COMPILED)
    actual = [results(model, lengths) for lengths in BATCHES]
    compiling._compile.cache_clear()
    assert COMPILED.on
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 2  # The blocks, and the subsampler.


@pytest.mark.parametrize("kind", ["plain", "depthwise"])
@pytest.mark.parametrize(("factor", "bands"), [(2, 80), (4, 7), (8, 10)])
def test_the_subsampler_as_it_is_compiled_equals_its_convolutions(kind, factor, bands):
    layers = small_encoder(factor=factor, subsampling=kind).subsampler.convolutions.double()
    for weight in layers.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    image = torch.randn(40, bands, 1, dtype=torch.float64)
    plain = layers(image[None].permute(0, 3, 1, 2))[0].permute(1, 2, 0).flatten(1)
    actual, expected = (
        [out, *torch.autograd.grad(out.sin().sum(), [*layers.parameters()])]
        for out in (compiling._subsample(image, layers), plain)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("factor", [1, 4, 8])
@pytest.mark.parametrize("most_frames", [1, 7])
def test_a_long_batch_is_subsampled_in_pieces(factor, most_frames):
    model = small_model(factor=factor).double()
    expected = results(model, BATCHES[1])
    model.encoder.subsampler.most_frames = most_frames
    torch.testing.assert_close(results(model, BATCHES[1]), expected, rtol=1e-5, atol=1e-5)


def test_no_piece_is_too_large_for_32_bit_indices():
    sizes, layer = [], small_encoder().spec.subsampling.model_copy(update={"channels": 256})
    with torch.device("meta"):
        layer = layer.build(80, 512, spectral=True)
    layer.convolutions[0].register_forward_hook(lambda _, inputs, output: sizes.append(output.numel()))
    features = Padded(torch.empty(400, 1250, 80, device="meta"), torch.full((400,), 1250))
    assert layer(features).data.shape == (400 * 312, 512)
    assert max(sizes) < 2**31 < sum(sizes)


@pytest.mark.parametrize("allowed", [False, True])
def test_without_fast_paths_attention_may_use_cudnn(monkeypatch, allowed):
    monkeypatch.setattr(shapes, "ALLOWED", allowed)
    with shapes.unplanned_attention():
        assert torch.backends.cuda.cudnn_sdp_enabled() != allowed
