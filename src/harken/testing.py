"""Contract checks. Training runs them before step 1, and the author of a plug-in can call them in tests."""

import logging
from collections.abc import Sequence
from itertools import pairwise

import torch

from harken.encoders import Encoder
from harken.errors import HarkenError
from harken.nn.projectors import Projector
from harken.sequences import Padded

log = logging.getLogger(__name__)

_MASK = "Mask by `inputs.lengths` in every convolution, statistic and attention."


def random_inputs(encoder: Encoder, lengths: Sequence[int], seed: int = 0) -> Padded:
    """Noise for `encoder`, on the host, with NaN in the padding."""
    return _noise(lengths, () if encoder.feature_dim is None else (encoder.feature_dim,), seed)


def check_encoder(
    encoder: Encoder,
    lengths: Sequence[int] | None = None,
    tolerance: float = 1e-4,
    allow_padding_leak: bool = False,
) -> None:
    """Raise `HarkenError` unless `encoder` predicts its lengths, and encodes a row alike in any batch.

    `lengths` count input steps. One that streams must pass `check_streaming` too. The encoder is left in
    evaluation mode.
    """
    lengths = lengths or [round(seconds * encoder.sample_rate) for seconds in (0.53, 1.27, 0.9)]
    leak = _find_leak(encoder, random_inputs(encoder, lengths), encoder.output_dim, tolerance)
    if leak and not allow_padding_leak:
        raise HarkenError(
            f"{leak} {_MASK} Or wrap the module that leaks in `harken.encoders.ClipByClip`, which runs each "
            "clip alone. Or accept text that depends on the batch, with encoder.allow_padding_leak=true."
        )
    if leak:
        log.warning(f"{leak} encoder.allow_padding_leak accepts that, so its text may depend on the batch.")
    if encoder.streams:
        check_streaming(encoder, tolerance=tolerance)


@torch.no_grad()
def check_streaming(
    encoder: Encoder, chunk_frames: int = 4, length: int | None = None, tolerance: float = 1e-4, seed: int = 0
) -> None:
    """Raise `HarkenError` unless `step` gives the frames of `in_chunks`, and gives them within a second.

    The input has `length` steps, and is cut at random. A step has not heard the later input, so the two
    can agree only if that changes no earlier frame.
    """
    name, rate = type(encoder).__name__, encoder.sample_rate
    length = round(3.1 * rate) if length is None else length
    inputs = random_inputs(encoder, [length], seed).to(next(encoder.parameters(), torch.empty(0)).device)
    (whole,) = encoder.eval().in_chunks(inputs, chunk_frames).rows()
    cuts = torch.randint(length + 1, (6,), generator=torch.Generator().manual_seed(seed)).tolist()
    state, parts = encoder.start(chunk_frames), []
    for first, stop in pairwise(sorted([0, *cuts, cuts[0], length])):
        frames, state = encoder.step(inputs.data[0, first:stop], state)
        parts.append(frames)
    given = sum(map(len, parts))
    streamed = torch.cat([*parts, encoder.step(inputs.data[0, :0], state, last=True)[0]])
    if streamed.shape != whole.shape:
        raise HarkenError(
            f"{name} gives {len(streamed)} frames from `step`, and {len(whole)} from `in_chunks`. "
            "The two must be equal."
        )
    if (len(whole) - given - chunk_frames) * encoder.frame_seconds > 1:
        raise HarkenError(
            f"{name} held {len(whole) - given} frames back until the last step. `step` must give each chunk "
            "once its input is there."
        )
    if gap := _gap(streamed, whole, tolerance):
        raise HarkenError(
            f"{name} encodes a stream differently from `in_chunks`, by {gap:.2g}. Carry all that a chunk "
            "reads of the past in the state, and let no layer read a later chunk."
        )


def check_projector(
    projector: Projector,
    input_dim: int,
    output_dim: int,
    lengths: Sequence[int] = (26, 63, 49),
    tolerance: float = 1e-4,
) -> None:
    """The same for a projector. `lengths` count the encoder's frames."""
    if leak := _find_leak(projector, _noise(lengths, (input_dim,), 0), output_dim, tolerance):
        raise HarkenError(f"{leak} {_MASK}")


def _noise(lengths: Sequence[int], step: tuple[int, ...], seed: int) -> Padded:
    generator = torch.Generator().manual_seed(seed)
    noise = 0.1 * torch.randn(len(lengths), max(lengths), *step, generator=generator)
    for row, length in zip(noise, lengths, strict=True):
        row[length:] = torch.nan
    return Padded(noise, torch.tensor(lengths))


@torch.no_grad()
def _find_leak(part: Encoder | Projector, inputs: Padded, output_dim: int, tolerance: float) -> str | None:
    """Wrong shapes and lengths are raised, since nothing can train with them."""
    name, leak = type(part).__name__, None
    inputs = inputs.to(next(part.parameters(), torch.empty(0)).device)
    together = part.eval()(inputs)
    if together.data.shape[2:] != (output_dim,):
        raise HarkenError(
            f"{name} gives frames of shape {tuple(together.data.shape[2:])}, "
            f"but its output_dim is {output_dim}. Make the two agree."
        )
    predicted = part.output_lengths(inputs.lengths).tolist()
    for row, batched, expected in zip(inputs.rows(), together.rows(), predicted, strict=True):
        (alone,) = part(Padded.from_rows([row])).rows()
        if not len(alone) == len(batched) == expected:
            raise HarkenError(
                f"{name} turns {len(row)} input steps into {len(alone)} frames alone and {len(batched)} in a "
                f"batch, and its output_lengths predicts {expected}. All three must be equal."
            )
        if gap := _gap(batched, alone, tolerance):
            leak = f"{name} encodes a clip differently beside others, by {gap:.2g}, so it sees padding."
    return leak


def _gap(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    """The largest difference, or 0 if rounding explains it. A pretrained encoder's values reach hundreds."""
    if not len(expected):
        return 0.0
    gap = float((found - expected).abs().max())
    return 0.0 if gap <= tolerance * max(1.0, float(expected.abs().max())) else gap
