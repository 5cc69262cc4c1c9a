"""What each step holds beside the training rows: audio to replay, and audio that the model labels itself.

Each is a stream with a plan of its own. So the training rows keep their order, batches and epochs.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from harken.batch import Batch
from harken.config.experiment import Experiment
from harken.data.corpus import Corpus
from harken.data.loading.clips import Clips
from harken.data.loading.plan import Plan
from harken.data.loading.shards import Shards
from harken.data.loading.steps import StepBatches, StepLoader
from harken.data.screening import Screening, describe_losses, describe_seconds, require_enough, screen
from harken.models import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stream:
    name: str
    """`replay` or `unlabelled`."""
    loader: StepLoader
    screening: Screening
    """Of the rows that the loader has."""

    @classmethod
    def of(
        cls,
        name: str,
        corpus: Corpus,
        encode: Callable[[str], list[int]],
        main: StepLoader,
        model: Model,
        experiment: Experiment,
        cache_share: float,
    ) -> "Stream":
        data, speeds, wanted = experiment.data, experiment.augment.speeds, main.clips.input_format
        wanted.require(corpus.feature_dim, f"data.{name}")
        found = screen(corpus, wanted.lengths, speeds, encode, model.reject_reason, (0, None))
        usable = np.setdiff1d(np.arange(len(corpus)), list(found.rejected))
        if left_out := list(found.left_out(corpus).values()):
            require_enough(name, left_out, corpus.seconds[usable], data.max_lost_share, "")
            log.warning(f"{len(left_out)} rows of data.{name} are left out.\n{describe_losses(left_out)}")
        corpus, num_tokens = corpus.select(usable), found.num_tokens[usable]
        step_seconds = getattr(data, f"{name}_ratio") * experiment.batch.seconds
        seed = int(np.random.SeedSequence([experiment.seed, *name.encode()]).generate_state(1)[0])
        if shards := Shards.of(corpus, data.remote_cache_mb, cache_share):
            shards.describe()
        plan = Plan([corpus.seconds], step_seconds, seed, speeds, shards=shards)
        log.info(
            f"{name}: {len(corpus):,} clips, {describe_seconds(corpus.seconds.sum())}, of which each step "
            f"adds about {corpus.seconds.sum() / plan.steps_per_epoch:.0f} s."
        )
        clips = Clips(corpus, wanted, main.clips.cache, () if experiment.augment.on_device else speeds)
        loss_seconds = model.loss_seconds(corpus.seconds, num_tokens)
        # Clips that the model labels itself are decoded first, and then each has a window of its own.
        joined = model.joined_seconds(corpus.seconds, num_tokens) if name == "replay" else None
        loader = replace(
            main, plan=plan, clips=clips, encode=encode, loss_seconds=loss_seconds, joined_seconds=joined
        )
        return cls(name, loader, Screening({}, num_tokens, found.token_ids))

    def beside(self, main: StepLoader) -> StepLoader:
        """Its loader, for the rank and the device of `main`."""
        shared = {"rank": main.rank, "num_ranks": main.num_ranks, "device_seconds": main.device_seconds}
        return replace(self.loader, **shared)  # type: ignore[arg-type]


class MixedStep(StepBatches):
    """A step with batches that have no targets yet. They do not count in its `seconds` or its `weight`."""

    def __init__(self, labelled: StepBatches, unlabelled: list[Batch]) -> None:
        super().__init__(labelled.batches, labelled.weight, labelled.seconds, labelled.unreadable)
        self.unlabelled = unlabelled

    def to(self, device: torch.device | str) -> "MixedStep":
        return MixedStep(super().to(device), [batch.to(device) for batch in self.unlabelled])

    def pin_memory(self) -> "MixedStep":
        return MixedStep(super().pin_memory(), [batch.pin_memory() for batch in self.unlabelled])


class MixedLoader(torch.utils.data.Dataset[StepBatches]):
    def __init__(self, main: StepLoader, streams: Sequence[Stream]) -> None:
        self.plan, self._main = main.plan, main
        self._streams = {stream.name: stream.beside(main) for stream in streams}

    def __getitem__(self, step: int) -> MixedStep:
        own, parts = self._main[step], {name: loader[step] for name, loader in self._streams.items()}
        unreadable = [problem for part in (own, *parts.values()) for problem in part.unreadable]
        for name, part in parts.items():
            for batch in part.batches:  # Each stream numbers its rows from 0.
                batch.keys = batch.keys and [(name, key) for key in batch.keys]
        unlabelled = parts.pop("unlabelled", None)
        real = [part for part in (own, *parts.values()) if part.weight] or [own]
        batches, seconds = [batch for part in real for batch in part.batches], sum(p.seconds for p in real)
        labelled = StepBatches(batches, real[0].weight, seconds, unreadable)
        return MixedStep(labelled, unlabelled.batches if unlabelled and unlabelled.weight else [])


def mixed(main: StepLoader, streams: Sequence[Stream]) -> Any:
    return MixedLoader(main, streams) if streams else main
