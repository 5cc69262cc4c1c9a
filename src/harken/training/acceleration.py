"""Turns on each fast path that gives this machine the same outputs and gradients as plain torch."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from harken.encoders import Encoder, EncoderSpec
from harken.encoders.native import NativeEncoderSpec
from harken.encoders.transformer import TransformerSpec
from harken.nn import fast_paths
from harken.nn.fast_paths import COMPILED, KERNELS, VARIABLE_LENGTH, FastPath
from harken.testing import random_inputs

log = logging.getLogger(__name__)

_SECONDS = 0.53, 1.27, 0.9
_STEPS_THAT_REPAY_COMPILING = 2000


def candidates(
    spec: EncoderSpec, device: torch.device, precision: str, max_steps: float = math.inf
) -> list[FastPath]:
    if not (fast_paths.ALLOWED and isinstance(spec, NativeEncoderSpec)):
        return []
    if device.type == "cpu":
        return [KERNELS] if KERNELS.on and precision == "32-true" else []
    if not isinstance(spec, TransformerSpec):
        return []
    flash = precision != "32-true" and spec.positions == "rotary" and not spec.attention_dropout
    return [*[VARIABLE_LENGTH] * flash, *[COMPILED] * (max_steps >= _STEPS_THAT_REPAY_COMPILING)]


def accelerate(
    spec: EncoderSpec,
    paths: list[FastPath],
    device: torch.device,
    precision: Callable[[], AbstractContextManager[object]],
) -> None:
    """The trial runs on two blocks of the encoder's shape, without dropout, whose masks would differ."""
    if not paths:
        return
    changes = {"num_layers": 2, "dropout": 0.0, "attention_dropout": 0.0, "spec_augment": None}
    encoder = (
        spec.model_copy(update={key: changes[key] for key in changes.keys() & dict(spec)}).build().to(device)
    )
    for path in paths:
        path.on = False
    with precision():
        # A GPU rounds to TF32 or to 16 bits, and differently in each kernel.
        tolerance = 1e-3 if device.type == "cpu" and not torch.is_autocast_enabled("cpu") else 5e-2
    expected = _outputs_and_gradients(encoder, device, precision)
    for path in paths:
        if path is COMPILED:
            log.info("Compiling the encoder's blocks. torch keeps the result for later runs.")
        path.on = True
        try:
            actual = _outputs_and_gradients(encoder, device, precision)
        except Exception as error:  # Drivers, compilers and kernels each have errors of their own.
            path.give_up(error)
            continue
        worst = torch.stack([(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]).max()
        if not worst <= tolerance:
            path.give_up(f"the results differ by {worst:.2g} of their size")
        elif path.on:
            log.debug(f"Checked {path.name} against plain torch: they differ by {worst:.2g}.")


def _outputs_and_gradients(
    encoder: Encoder, device: torch.device, precision: Callable[[], AbstractContextManager[object]]
) -> tuple[Tensor, Tensor]:
    inputs = random_inputs(encoder, [round(seconds * encoder.sample_rate) for seconds in _SECONDS])
    with precision():
        frames = encoder(inputs.to(device)).pack().data.float()
    direction = torch.arange(frames.numel(), device=device).sin().view_as(frames)
    gradients = torch.autograd.grad(frames, list(encoder.parameters()), direction, materialize_grads=True)
    return frames.detach(), torch.cat([gradient.flatten() for gradient in gradients])
