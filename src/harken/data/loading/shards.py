"""Training from remote shards that are too large to keep: which are mixed at a time, and fetching ahead.

A shard is what is fetched as a whole and holds several rows: a tar or Arrow file, a Parquet row group, or a
long recording. A window is the shards that are mixed at a time. The cache holds two, and a little more.
"""

import logging
import math
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harken.audio import remote, remote_cache, storage
from harken.audio.source import AudioError, Source
from harken.data.corpus import TEXT, Corpus
from harken.errors import HarkenError

log = logging.getLogger(__name__)

_WINDOW_SHARE = 0.4
_FETCHERS = threading.Semaphore(8)


@dataclass(frozen=True)
class Shards:
    codes: np.ndarray
    """Each row's shard, numbered as they first come. -1 for a row that can be read in any order."""
    sizes: np.ndarray
    """In bytes."""
    cache_mb: float | None
    share: float = 1.0
    """Of the cache. Each plan of a run that reads from a store has an equal one."""

    @classmethod
    def of(cls, corpus: Corpus, cache_mb: float | None = None, share: float = 1.0) -> Self | None:
        """None if no row is remote."""
        if not (is_remote := corpus.remote_rows).any():
            return None
        far = corpus.select(is_remote)
        paths, groups = far.column("path"), pc.replace_substring_regex(far.column("member"), ":.*", "")
        groups = pc.if_else(pc.equal(far.column("storage"), "parquet"), groups, pa.scalar("", TEXT))
        files = paths.combine_chunks().dictionary_encode()
        names = pc.binary_join_element_wise(paths, groups, pa.scalar(" ", TEXT)).combine_chunks()
        file_of, piece_of = files.indices.to_numpy(), names.dictionary_encode().indices.to_numpy()
        is_shared = np.bincount(piece_of)[piece_of] > 1
        _, firsts, shard_of = np.unique(piece_of[is_shared], return_index=True, return_inverse=True)
        homes, home_of = np.unique(file_of[is_shared][firsts], return_inverse=True)
        file_bytes = np.array(remote.in_parallel(_size, files.dictionary.take(homes).to_pylist()), float)
        shares = (
            np.bincount(shard_of, far.seconds[is_shared]) / np.bincount(file_of, far.seconds)[homes[home_of]]
        )
        codes = np.full(len(corpus), -1)
        codes[np.flatnonzero(is_remote)[is_shared]] = shard_of
        return cls(codes, file_bytes[home_of] * shares, cache_mb, share)

    @property
    def num_windows(self) -> int:
        """It follows the setting and not the machine's variable, so that a run's settings decide its plan."""
        caches = self.sizes.sum() / (2**20 * self.share * (self.cache_mb or remote_cache.DEFAULT_MB))
        return 1 if caches <= 1 else min(math.ceil(caches / _WINDOW_SHARE), len(self.sizes))

    def windows(self, order: np.ndarray) -> np.ndarray:
        """Each shard's window, when they are taken in that order. The windows are of about one size."""
        sizes, windows = self.sizes[order], np.empty(len(order), int)
        middles = (np.cumsum(sizes) - sizes / 2) / max(1, sizes.sum())
        windows[order] = (middles * self.num_windows).astype(int).clip(max=self.num_windows - 1)
        return windows

    def describe(self) -> None:
        room, size = remote_cache.limit_bytes() / 2**20, self.sizes.sum() / 2**20
        if self.num_windows > 1:
            log.info(
                f"The {len(self.sizes):,} remote shards hold {size:,.0f} MB, and the cache {room:,.0f} MB. "
                f"About {len(self.sizes) / self.num_windows:.1f} of them are mixed at a time; a larger "
                "data.remote_cache_mb mixes more."
            )
        if room < min(size, self.cache_mb or remote_cache.DEFAULT_MB):
            log.warning(f"Shards will be fetched many times an epoch. Set data.remote_cache_mb={room:.0f}.")
        elif self.num_windows > 1 and 2 * self.sizes.max() > 2**20 * room * self.share:
            enough = math.ceil(self.sizes.max() / _WINDOW_SHARE / self.share / 2**20)
            log.warning(
                "The cache cannot hold two of the largest shards, so some will be fetched many times. "
                f"Set data.remote_cache_mb={enough} or more."
            )


def _size(url: str) -> int:
    try:
        return remote.status(url).size or 0
    except AudioError:  # Training will meet it too, and records it then.
        return 0


def fetch(sources: Iterable[Source], failures: type[Exception] = AudioError) -> None:
    """Bring the shards of some clips into the cache. Reading a clip reports its fault."""
    for source in {storage.shard_of(source): source for source in sources}.values():
        if threading.main_thread().is_alive():
            with suppress(failures):
                storage.fetch(source)


def fetch_soon(sources: list[Source]) -> None:
    """The same on a thread, unless the store is so slow that enough are at it already."""

    def work() -> None:
        try:
            fetch(sources, HarkenError)
        finally:
            _FETCHERS.release()

    if sources and _FETCHERS.acquire(blocking=False):
        threading.Thread(target=work, name="fetch").start()
