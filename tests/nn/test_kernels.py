"""Each CPU kernel against plain torch, for outputs and gradients."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from harken.nn.attention import Chunks, SelfAttention
from harken.nn.fast import Linear, library, times
from harken.nn.fast.cpu import AddDropout, PackedAttention, SiluDropout
from harken.nn.sublayers import Convolution
from harken.nn.subsampling import SubsamplingSpec
from harken.sequences import Packed, Padded

LENGTHS = st.lists(st.integers(0, 80), min_size=1, max_size=4).filter(any)


@pytest.fixture(autouse=True, scope="module", params=["own", "AVX2"])
def vector_width(request):
    """The CPU's widest vectors, and the narrower ones that most other machines have."""
    if not library.takes(torch.zeros(1)):
        pytest.skip("there is no C++ compiler with OpenMP")
    if request.param != "own" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("AVX2 is this CPU's own, or beyond it")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "outruns_torch", lambda side: True)  # So that every CPU tests the products.
        if request.param != "own":
            narrow = library.load(request.param)
            patch.setattr(library, "_library", lambda: narrow)
        yield


def with_grads(output, *inputs):
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, inputs, direction)


def assert_all_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            one, other, rtol=1e-4, atol=2e-5 * max(1, float(other.detach().abs().max()))
        )


def assert_as_on_padded_frames(layer, dim, lengths, *context):
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    frames = Packed(torch.randn(sum(lengths), dim, requires_grad=True), torch.tensor(lengths))
    inputs = frames.data, *layer.parameters()
    plain = frames.from_grid(layer(frames.pad(), *context)).data
    assert_all_close(with_grads(layer(frames, *context), *inputs), with_grads(plain, *inputs))


@pytest.mark.parametrize("positions", ["rotary", "relative"])
@given(LENGTHS, st.sampled_from([2, 6, 24, 44, 64]), st.integers(1, 3))
def test_attention(positions, lengths, head_dim, heads):
    torch.manual_seed(0)
    assert_as_on_padded_frames(
        SelfAttention(head_dim * heads, heads, positions, 0), head_dim * heads, lengths
    )


@pytest.mark.parametrize("positions", ["rotary", "relative"])
@settings(max_examples=20)
@given(LENGTHS, st.lists(st.integers(1, 50) | st.just(2**31), min_size=4, max_size=4), st.integers(0, 40))
def test_attention_in_chunks(positions, lengths, sizes, left):
    torch.manual_seed(0)
    chunks = Chunks(torch.tensor(sizes[: len(lengths)]), left)
    assert_as_on_padded_frames(SelfAttention(12, 2, positions, 0), 12, lengths, chunks)


@given(LENGTHS, st.sampled_from([16, 48]), st.sampled_from([1, 3, 15, 31]), st.booleans())
def test_gated_convolution(lengths, dim, kernel_size, causal):
    torch.manual_seed(0)
    assert_as_on_padded_frames(Convolution(dim, kernel_size, causal=causal), dim, lengths)


@given(LENGTHS, st.sampled_from(["plain", "depthwise"]), st.sampled_from([1, 2, 4, 8]), st.integers(1, 11))
def test_subsampling(lengths, kind, factor, bands):
    torch.manual_seed(0)
    layer = SubsamplingSpec(kind=kind, factor=factor, channels=32).build(bands, 4, spectral=True)
    for weight in layer.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    features = Padded.from_rows([torch.randn(length, bands) for length in [*lengths, 8]])
    plain, weights = layer.forward_padded(features).pack().data, list(layer.parameters())
    assert_all_close(with_grads(layer(features).data, *weights), with_grads(plain, *weights))


WIDTHS = st.sampled_from([16, 32, 48, 112, 272])


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@given(st.integers(0, 300), WIDTHS | st.just(20), WIDTHS | st.just(5), st.booleans())
def test_linear(rows, inputs, outputs, bias):
    torch.manual_seed(0)
    layer, data = Linear(inputs, outputs, bias), torch.randn(rows, inputs, requires_grad=True)
    fused, plain = layer(data), functional.linear(data, layer.weight, layer.bias)
    assert ("LinearProduct" in fused.grad_fn.name()) == (rows > 0 and inputs % 16 == outputs % 16 == 0)
    torch.testing.assert_close(
        *(with_grads(output, data, *layer.parameters()) for output in (fused, plain)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("width", [16, 40, 48])
def test_a_product_of_sides_that_do_not_fit_is_refused(width):
    for product in (Linear(32, 32), lambda data: times(data, torch.randn(32, 32))):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            product(torch.randn(5, width))


@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 300), WIDTHS, st.booleans(), st.booleans())
def test_products_are_right_and_the_same_on_any_number_of_threads(count, rows, depth, columns, one, other):
    torch.manual_seed(0)
    left = torch.randn(count, depth, rows).mT if one else torch.randn(count, rows, 2 * depth)[..., ::2]
    right = torch.randn(count, columns, depth).mT if other else torch.randn(count, depth, columns)
    with threads(1):
        alone = times(left, right)
    assert_all_close([alone], [(left.double() @ right.double()).float()])
    with threads(5):
        assert torch.equal(times(left, right), alone)


@settings(max_examples=25)
@given(st.integers(1, 2), st.integers(1, 2100), st.integers(256, 1100), st.integers(16, 34), st.data())
def test_large_products_are_right_and_the_same_on_any_number_of_threads(count, rows, depth, vectors, data):
    torch.manual_seed(0)
    left, right = torch.randn(count, rows, depth) / 8, torch.randn(count, depth, 16 * vectors)
    left, right = (side.mT.contiguous().mT if data.draw(st.booleans()) else side for side in (left, right))
    with threads(1):
        alone = times(left, right)
    assert_all_close([alone], [(left.double() @ right.double()).float()])
    with threads(3):
        assert torch.equal(times(left, right), alone)


def test_a_large_linear_layer_equals_torchs():
    layer, data = Linear(528, 272), torch.randn(1031, 528, requires_grad=True)
    outputs = layer(data), functional.linear(data, layer.weight, layer.bias)
    torch.testing.assert_close(
        *(with_grads(output, data, *layer.parameters()) for output in outputs), rtol=1e-3, atol=1e-3
    )


def seeded(function, *arguments):
    torch.manual_seed(5)
    return function.apply(*arguments)


def mask_of(shape, rate):
    return seeded(AddDropout, torch.zeros(shape), torch.ones(shape), 1, rate)


@pytest.mark.parametrize("rate", [0, 0.3])
def test_fused_dropout_equals_plain_torch_with_the_same_mask(rate):
    base, data = (torch.linspace(-limit, limit, 4800).view(-1, 48).requires_grad_() for limit in (1, 100))
    mask = mask_of(data.shape, rate)
    assert_all_close(
        with_grads(seeded(SiluDropout, data, rate), data), with_grads(functional.silu(data) * mask, data)
    )
    assert_all_close(
        with_grads(seeded(AddDropout, base, data, 0.5, rate), base, data),
        with_grads(base + 0.5 * mask * data, base, data),
    )


@pytest.mark.parametrize("base_type", [torch.float32, torch.bfloat16])
def test_fused_dropout_in_bf16_rounds_the_fp32_result_once(base_type):
    base = torch.randn(100, 48).to(base_type).requires_grad_()
    data = (10 * torch.randn(100, 48)).bfloat16().requires_grad_()
    for function, tensors, options in ((SiluDropout, [data], [0.3]), (AddDropout, [base, data], [0.5, 0.3])):
        fused = seeded(function, *tensors, *options)
        rounded = seeded(function, *(each.float() for each in tensors), *options).to(tensors[0].dtype)
        torch.testing.assert_close(with_grads(fused, *tensors), with_grads(rounded, *tensors), rtol=0, atol=0)


def test_attention_dropout_equals_plain_torch_with_the_same_mask():
    length, still = 48, torch.cat([torch.zeros(48, 24), torch.ones(48, 24)], 1)
    qkv = torch.randn(length, 3, 1, 48, requires_grad=True)
    queries, keys, values = qkv[:, :, 0].unbind(1)
    plain = ((queries @ keys.T / 48**0.5).softmax(-1) * mask_of((length, length), 0.3)) @ values
    fused = seeded(PackedAttention, qkv, Packed(qkv, torch.tensor([length])), 0.3, None, still, None, None)
    assert_all_close(with_grads(fused, qkv), with_grads(plain, qkv))


def test_masks_have_the_stated_rate_and_no_pattern():
    shape = 1000, 1024
    first, second = mask_of(shape, 0.1), AddDropout.apply(torch.zeros(shape), torch.ones(shape), 1, 0.1)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert float((first == 0).float().mean()) == pytest.approx(0.1, abs=1e-3)
    others = second, first.roll(1, 0), first.roll(1, 1), first.roll(16, 1)
    correlations = torch.stack([mask.flatten() for mask in (first, *others)]).corrcoef()[0, 1:]
    assert correlations.abs().max() < 4e-3


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_never_hidden_and_stays_in_its_row(value):
    data = torch.randn(30, 16)
    data[3, 5] = value
    frames = Packed(data, torch.tensor([10, 20]))
    for layer in (SelfAttention(16, 2, "relative", 0), SelfAttention(16, 2, "rotary", 0), Convolution(16, 3)):
        assert [bool(row.isfinite().all()) for row in frames.with_data(layer(frames)).rows()] == [False, True]
    assert not SiluDropout.apply(data, 0).isfinite().all()
    assert not SiluDropout.apply(data.bfloat16(), 0).isfinite().all()
