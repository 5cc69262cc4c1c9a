"""The GPU's fast paths, with stand-ins for the card, and the check that admits any fast path."""

from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from small import small_encoder
from torch.nn import functional

import harken
from harken.encoders.acceleration import accelerate, candidates
from harken.nn.fast import (
    COMPILED,
    DEVICE_CTC,
    FILLED,
    FUSED_CONVOLUTIONS,
    KERNELS,
    VARIABLE_LENGTH,
    cpu,
    gpu,
    library,
)
from harken.testing import random_inputs

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def switches_restored(monkeypatch):
    for path in (KERNELS, DEVICE_CTC, VARIABLE_LENGTH, FILLED, FUSED_CONVOLUTIONS, COMPILED):
        monkeypatch.setattr(path, "device_type", path.device_type)
        monkeypatch.setattr(path, "on", path is KERNELS)


def bf16():
    return torch.autocast("cpu", torch.bfloat16)


def flash_by_definition(queries, keys, values, starts, _starts, width, _width, *, scale, window_size):
    assert min(window_size) >= width  # It hides no frame. With none at all, torch may choose cuDNN.
    assert (starts.dtype, queries.dtype, queries.shape[-1] % 8) == (torch.int32, torch.bfloat16, 0)
    assert width >= starts.diff().max()
    rows = [[part[a:b].transpose(0, 1) for part in (queries, keys, values)] for a, b in pairwise(starts)]
    return torch.cat([((scale * q @ k.mT).softmax(-1) @ v).transpose(0, 1) for q, k, v in rows])


def refusing(*arguments, **options):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


def half_the_scale(*arguments, scale, **options):
    return flash_by_definition(*arguments, scale=scale / 2, **options)


def no_gradient_to_keys(queries, keys, *arguments, **options):
    return flash_by_definition(queries, keys.detach(), *arguments, **options)


def wrong_on_long_rows(*arguments, scale, **options):
    return flash_by_definition(*arguments, scale=scale * (arguments[-1] <= 128), **options)


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [(flash_by_definition, None), (refusing, "Ampere")]
    + [(kernel, "differ by") for kernel in (half_the_scale, no_gradient_to_keys, wrong_on_long_rows)],
)
def test_variable_length_attention_is_used_only_if_it_is_right(monkeypatch, caplog, kernel, complaint):
    monkeypatch.setattr(gpu.varlen, "varlen_attn", kernel)
    KERNELS.on = False
    accelerate(small_encoder(dim=24, num_heads=2).spec, [VARIABLE_LENGTH, FILLED], CPU, bf16)
    assert FILLED.on
    assert VARIABLE_LENGTH.on == (complaint is None)
    assert (complaint or "") in caplog.text


def test_a_wrong_cpu_kernel_is_turned_off(monkeypatch, caplog):
    if not library.takes(torch.zeros(1)):
        pytest.skip("there is no C++ compiler with OpenMP")
    spec = small_encoder().spec
    accelerate(spec, [KERNELS], CPU, nullcontext)
    assert KERNELS.on
    monkeypatch.setattr(cpu.SiluDropout, "backward", lambda ctx, grad: (grad, None))
    accelerate(spec, [KERNELS], CPU, nullcontext)
    assert not KERNELS.on
    assert "Plain torch takes the place of the fused CPU kernels" in caplog.text


def test_with_no_compiler_a_run_says_so_once_and_finishes(train, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("HARKEN_CACHE", str(tmp_path / "cache"))
    library._library.cache_clear()
    outcome = train()
    library._library.cache_clear()
    assert (outcome.status, outcome.err.count("no-such-compiler")) == (0, 1)


def test_a_damaged_library_is_built_again(monkeypatch, tmp_path):
    if not library.takes(torch.zeros(1)):
        pytest.skip("there is no C++ compiler with OpenMP")
    whole = Path(library._library()._name)
    monkeypatch.setenv("HARKEN_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "_compile", lambda flags, out: whole.read_bytes())
    (damaged := tmp_path / "kernels" / whole.name).parent.mkdir()
    damaged.write_bytes(whole.read_bytes()[:20_000])
    assert library.load(torch.backends.cpu.get_cpu_capability()).attention
    assert damaged.read_bytes() == whole.read_bytes()


def cudnn_by_definition(scores, tokens, frames, counts, blank, deterministic, zero_infinity):
    assert (blank, scores.is_contiguous(), tokens.ndim) == (0, True, 1)
    assert {tokens.dtype, frames.dtype, counts.dtype} == {torch.int32}
    return functional.ctc_loss(scores, tokens, frames, counts, reduction="none"), None


def ignoring_lengths(scores, tokens, frames, *arguments):
    return cudnn_by_definition(scores, tokens, torch.full_like(frames, len(scores)), *arguments)


@pytest.mark.parametrize("kernel", [cudnn_by_definition, ignoring_lengths, refusing])
def test_cudnns_ctc_loss_is_used_only_if_it_is_right(monkeypatch, kernel):
    monkeypatch.setattr(torch, "_cudnn_ctc_loss", kernel)
    accelerate(small_encoder().spec, [DEVICE_CTC], CPU, nullcontext)
    assert DEVICE_CTC.on == (kernel is cudnn_by_definition)


def test_a_path_leaves_other_devices_alone(monkeypatch):
    monkeypatch.setattr(gpu.varlen, "varlen_attn", refusing)
    KERNELS.on, VARIABLE_LENGTH.on, VARIABLE_LENGTH.device_type = False, True, "cuda"
    encoder = small_encoder()
    with bf16():
        assert encoder(random_inputs(encoder, [9000])).data.isfinite().all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"positions": "relative", "convolution_norm": "batch"},
        {"streaming": True, "features": {"kind": "fbank", "normalization": "global"}},
    ],
    ids=str,
)
def test_a_cpu_keeps_its_fast_paths_in_bf16(settings):
    if not library.takes(torch.zeros(1)):
        pytest.skip("there is no C++ compiler with OpenMP")
    spec = small_encoder(**settings).spec
    accelerate(spec, candidates(spec, CPU, "bf16-mixed"), CPU, bf16)
    assert (KERNELS.on, FILLED.on) == (True, True)


def test_loading_a_model_turns_a_wrong_cpu_kernel_off(monkeypatch, caplog, train, tmp_path):
    if not library.takes(torch.zeros(1)):
        pytest.skip("there is no C++ compiler with OpenMP")
    train()
    harken.load(tmp_path / "run", device="cpu")
    assert KERNELS.on
    monkeypatch.setattr(cpu.SiluDropout, "forward", lambda ctx, data, rate: data.relu())
    harken.load(tmp_path / "run", device="cpu")
    assert not KERNELS.on
    assert "differ by" in caplog.text


@pytest.mark.parametrize(
    ("settings", "situation", "expected"),
    [
        ({}, (GPU, "bf16-mixed"), [DEVICE_CTC, VARIABLE_LENGTH, FILLED, FUSED_CONVOLUTIONS, COMPILED]),
        ({}, (GPU, "bf16-mixed", 50), [DEVICE_CTC, VARIABLE_LENGTH, FILLED]),
        ({}, (GPU, "32-true"), [DEVICE_CTC, FILLED, FUSED_CONVOLUTIONS, COMPILED]),
        ({"positions": "relative"}, (GPU, "bf16-mixed"), [DEVICE_CTC, FILLED, FUSED_CONVOLUTIONS, COMPILED]),
        (
            {"streaming": True, "features": {"normalization": "global"}},
            (GPU, "bf16-mixed", 50),
            [DEVICE_CTC, FILLED],
        ),
        ({"kind": "lstm"}, (GPU, "bf16-mixed"), [DEVICE_CTC]),
        ({"kind": "lstm"}, (CPU, "32-true"), [KERNELS]),
        ({}, (CPU, "32-true"), [KERNELS]),
    ],
)
def test_only_paths_that_can_serve_the_encoder_are_tried(settings, situation, expected):
    assert candidates(small_encoder(**settings).spec, *situation) == expected
