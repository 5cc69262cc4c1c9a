"""Runs an encoder's blocks through `torch.compile`. All blocks of a kind share one graph, for every shape."""

from collections.abc import Callable
from functools import cache

import torch
from torch import nn

from harken.nn import fast_paths
from harken.sequences import Packed

BACKEND: str | Callable[..., object] = "inductor"


def run_block(block: nn.Module, frames: Packed, training: bool) -> Packed:
    # torch would compile again for each size that is 1, and for decoding. Neither would repay it.
    if not (fast_paths.COMPILED.on and training and len(frames) > 1 and frames.width > 1):
        return block(frames)
    frames.prepare()
    try:
        return _compiled()(block, frames)
    except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
        fast_paths.COMPILED.give_up(error)
        return block(frames)


@cache
def _compiled() -> Callable[[nn.Module, Packed], Packed]:
    from torch._dynamo import config

    config.optimize_ddp = False  # DDP can already work between blocks, so none needs splitting.
    return torch.compile(lambda block, frames: block(frames), dynamic=True, fullgraph=True, backend=BACKEND)
