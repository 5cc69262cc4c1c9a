"""Contract checks. Training runs them before step 1, and the author of a plug-in can call them in tests."""

from collections.abc import Sequence

import torch

from harken.encoders import Encoder
from harken.errors import HarkenError
from harken.sequences import Padded


def random_inputs(encoder: Encoder, lengths: Sequence[int], seed: int = 0) -> Padded:
    """Noise for `encoder`, on the host, with NaN in the padding."""
    step = () if encoder.feature_dim is None else (encoder.feature_dim,)
    noise = 0.1 * torch.randn(
        len(lengths), max(lengths), *step, generator=torch.Generator().manual_seed(seed)
    )
    for row, length in zip(noise, lengths, strict=True):
        row[length:] = torch.nan
    return Padded(noise, torch.tensor(lengths))


@torch.no_grad()
def check_encoder(encoder: Encoder, lengths: Sequence[int] | None = None, tolerance: float = 1e-4) -> None:
    """Raise `HarkenError` unless `encoder` predicts its lengths, and encodes a row alike in any batch.

    `lengths` count input steps. The encoder is left in evaluation mode.
    """
    name = type(encoder).__name__
    device = next(encoder.parameters(), torch.empty(0)).device
    lengths = lengths or [round(seconds * encoder.sample_rate) for seconds in (0.53, 1.27, 0.9)]
    inputs = random_inputs(encoder, lengths).to(device)
    together = encoder.eval()(inputs)
    if together.data.shape[2:] != (encoder.output_dim,):
        raise HarkenError(
            f"{name} gives frames of shape {tuple(together.data.shape[2:])}, "
            f"but its output_dim is {encoder.output_dim}. Make the two agree."
        )
    predicted = encoder.output_lengths(inputs.lengths).tolist()
    for row, batched, expected in zip(inputs.rows(), together.rows(), predicted, strict=True):
        (alone,) = encoder(Padded.from_rows([row])).rows()
        if not len(alone) == len(batched) == expected:
            raise HarkenError(
                f"{name} turns {len(row)} input steps into {len(alone)} frames alone and {len(batched)} in a "
                f"batch, and its output_lengths predicts {expected}. All three must be equal."
            )
        if not torch.allclose(batched, alone, rtol=tolerance, atol=tolerance):
            raise HarkenError(
                f"{name} encodes a clip differently beside others, by {(batched - alone).abs().max():.2g}, "
                "so it sees padding. Mask by `inputs.lengths` in every convolution, statistic and attention."
            )
