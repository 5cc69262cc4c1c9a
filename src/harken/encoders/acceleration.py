"""Which fast paths could serve an encoder, and their trial on a short one of its shape."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from harken.encoders.base import Encoder, EncoderSpec
from harken.encoders.native import NativeEncoderSpec
from harken.encoders.transformer import TransformerSpec
from harken.nn import fast
from harken.nn.attention import SelfAttention
from harken.nn.losses import negative_log_likelihood
from harken.sequences import Padded

log = logging.getLogger(__name__)

_BATCHES = (13, 35, 22), (150, 40)  # In frames. Above 128, torch may choose another attention kernel.
_TYPICAL_BATCH = range(280, 330)
_CHUNK_FRAMES = 6
_NUM_CLASSES = 32
_STEPS_THAT_REPAY_COMPILING = 2000

Precision = Callable[[], AbstractContextManager[object]]


def candidates(
    spec: EncoderSpec, device: torch.device, precision: str, max_steps: float = math.inf
) -> list[fast.FastPath]:
    if not fast.ALLOWED:
        return []
    spec = spec.native_spec() or spec
    on_gpu, halved, attends = device.type != "cpu", precision != "32-true", isinstance(spec, TransformerSpec)
    plain = (
        isinstance(spec, TransformerSpec)
        and spec.positions == "rotary"
        and not (spec.attention_dropout or spec.streaming)
    )
    compiles = on_gpu and attends and max_steps >= _STEPS_THAT_REPAY_COMPILING
    serves = {
        fast.KERNELS: not on_gpu and fast.KERNELS.on and isinstance(spec, NativeEncoderSpec),
        fast.DEVICE_CTC: on_gpu,
        fast.VARIABLE_LENGTH: on_gpu and halved and plain,
        fast.FILLED: attends and (on_gpu or halved),
        fast.FUSED_CONVOLUTIONS: compiles,  # They act only in compiled code, and so are tried with it.
        fast.COMPILED: compiles,
    }
    return [path for path in serves if serves[path]]


def accelerate(
    spec: EncoderSpec, paths: list[fast.FastPath], device: torch.device, precision: Precision
) -> None:
    """The trial runs on two blocks of the encoder's shape. Dropout is off, since its masks would differ."""
    for path in (fast.DEVICE_CTC, fast.VARIABLE_LENGTH, fast.FILLED, fast.FUSED_CONVOLUTIONS, fast.COMPILED):
        path.on, path.device_type = False, device.type  # An earlier run checked them for another model.
    if fast.DEVICE_CTC in paths:
        _admit([fast.DEVICE_CTC], partial(_ctc_results, device), tolerance=1e-2)
    if not (paths := [path for path in paths if path is not fast.DEVICE_CTC]):
        return
    spec = spec.native_spec() or spec
    exact = _trial_encoder(spec, device, dropout=0.0, attention_dropout=0.0)
    with precision():
        # A GPU rounds to TF32 or to 16 bits, and differently in each kernel.
        tolerance = 2e-2 if device.type == "cpu" and not torch.is_autocast_enabled("cpu") else 1e-1

    def results() -> list[Tensor]:
        if fast.COMPILED.on:
            log.info("Compiling the encoder. torch keeps the result for later runs.")
            # Dropout changes the graph, and torch tunes its kernels for the first size that they meet.
            _outputs_and_gradients(_trial_encoder(spec, device), device, precision, [_TYPICAL_BATCH])
        return _outputs_and_gradients(exact, device, precision)

    _admit(paths, results, tolerance)


@torch.no_grad()
def check_kernels_for_decoding(spec: EncoderSpec) -> None:
    """The CPU's trial for a model that will not train, and so needs no gradients."""
    cpu, spec = torch.device("cpu"), spec.native_spec() or spec
    if paths := candidates(spec, cpu, "32-true"):
        with torch.random.fork_rng([]):
            encoder = _trial_encoder(spec, cpu, num_layers=1).eval()
        _admit(paths, lambda: [encoder(_noise(encoder, _BATCHES[0])).grid()], tolerance=1e-3)


def _admit(paths: list[fast.FastPath], results: Callable[[], list[Tensor]], tolerance: float) -> None:
    """Each path is tried together with those before it that passed."""
    for path in paths:
        path.on = False
    expected = results()
    for path in paths:
        path.on = True
        try:
            # Each tensor is held to its own size, so that a fault in one layer cannot hide among the others.
            pairs = zip(results(), expected, strict=True)
            worst = float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-6) for a, b in pairs]).max())
        except Exception as error:  # Drivers, compilers and kernels each have errors of their own.
            path.give_up(error)
            continue
        if not worst <= tolerance:
            path.give_up(f"the results differ by {worst:.2g} of their size")
        elif path.on:
            log.debug(f"Checked {path.name} against plain torch: they differ by {worst:.2g}.")


@torch.no_grad()
def _trial_encoder(spec: EncoderSpec, device: torch.device, **changes: float) -> Encoder:
    settings = {key: value for key, value in changes.items() if key in dict(spec)}
    encoder = spec.model_copy(update={"num_layers": 2} | settings).build()
    # Untrained attention is so even that wrong scores would not show.
    for layer in encoder.modules():
        if isinstance(layer, SelfAttention):
            layer.input.weight *= 2
    return encoder.to(device)


def _noise(encoder: Encoder, frames_by_row: Iterable[int]) -> Padded:
    lengths = [round(count * encoder.frame_seconds * encoder.sample_rate) for count in frames_by_row]
    step = [encoder.feature_dim] if encoder.feature_dim else []
    noise = torch.randn(len(lengths), max(lengths), *step, generator=torch.Generator().manual_seed(0))
    return Padded(0.1 * noise, torch.tensor(lengths))


def _ctc_results(device: torch.device) -> list[Tensor]:
    """From a text that needs every frame to the longest that cuDNN takes, on even and peaked scores."""
    random, blank = torch.Generator().manual_seed(0), _NUM_CLASSES - 1
    texts = [torch.tensor([5, 5, 0])]
    texts += [torch.randint(blank, (size,), generator=random) for size in (1, 40, 255)]
    results: list[Tensor] = []
    for scale in (1, 10):
        logits = (scale * torch.randn(4, 700, _NUM_CLASSES, generator=random)).to(device).requires_grad_()
        log_probs = Padded(logits.log_softmax(-1), torch.tensor([4, 30, 200, 700]))
        loss = negative_log_likelihood(log_probs, Padded.from_rows(texts), blank)
        results += [loss.detach(), *torch.autograd.grad(loss, logits)[0]]
    return results


def _outputs_and_gradients(
    encoder: Encoder, device: torch.device, precision: Precision, batches: Iterable[Iterable[int]] = _BATCHES
) -> list[Tensor]:
    results: list[Tensor] = []
    for frames_by_row in batches:
        inputs = _noise(encoder, frames_by_row).to(device)
        with precision():
            encoded = encoder.in_chunks(inputs, _CHUNK_FRAMES) if encoder.streams else encoder(inputs)
            frames = encoded.pack().data.float()
        direction = torch.arange(frames.numel(), device=device).sin().view_as(frames)
        matrices = [weight for weight in encoder.parameters() if weight.ndim > 1]
        results.append(frames.detach())
        results += torch.autograd.grad(frames, matrices, direction, materialize_grads=True)
    return results
