"""Brings a corpus's clips into the form that an encoder takes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from harken.audio import remote_cache
from harken.audio.reading import AudioError, open_clip, read_clip
from harken.audio.resampling import resample, resample_blocks, resampled_length
from harken.audio.source import Source
from harken.audio.urls import is_url
from harken.console import progress_bar
from harken.data.audit.cache import source_stamp
from harken.data.corpus import Corpus
from harken.data.loading.cache import ClipCache
from harken.data.loading.shards import Shards
from harken.data.loading.speed import change_speed, length_at
from harken.errors import HarkenError, StoreError
from harken.files import expand_home


def file_source(path: Path) -> Source:
    return Source(str(expand_home(path).absolute()), "features" if path.suffix == ".npy" else "file")


@dataclass(frozen=True)
class InputFormat:
    """Mono samples at `sample_rate`, or, with a `feature_dim`, precomputed frames at that rate."""

    sample_rate: int
    feature_dim: int | None = None

    def require(self, feature_dim: int | None, name: str) -> None:
        if feature_dim != self.feature_dim:
            given, wanted = (
                f"{dim}-wide features" if dim else "audio" for dim in (feature_dim, self.feature_dim)
            )
            raise HarkenError(f"{name} holds {given}, but the model takes {wanted}. Give it {wanted}.")

    def convert(self, clip: np.ndarray, rate: int, *, name: str) -> np.ndarray:
        """`clip` and `rate` are as `read_clip` gives them."""
        if not rate and clip.ndim != 2:
            raise HarkenError(f"{name} has the shape {clip.shape}. Features must be (frames, dimensions).")
        self.require(None if rate else clip.shape[1], name)
        return resample(clip, rate, self.sample_rate) if rate else clip

    def blocks(self, source: Source) -> Iterator[np.ndarray]:
        """A clip of any length, a few seconds at a time."""
        with open_clip(source) as clip:
            self.require(None if clip.rate else clip.width, source.path)
            yield from resample_blocks(clip.blocks, clip.rate, self.sample_rate)
            clip.warn_of_oddities(source.path)

    def silence(self, length: int) -> np.ndarray:
        return np.zeros((length, self.feature_dim) if self.feature_dim else length, np.float32)

    def lengths(self, corpus: Corpus, speed: float = 1.0) -> np.ndarray:
        """The length that `Clips.read` will give each row."""
        if self.feature_dim:
            return corpus.num_samples
        return length_at(resampled_length(corpus.num_samples, corpus.sample_rates, self.sample_rate), speed)


class Clips:
    """Reads the rows of a corpus, and keeps them in `cache`, decoded and at the model's rate.

    If they fit in its memory at every one of `speeds` too, it keeps those as well. A clip is the same to the
    last bit whether it comes from the cache or from its file.
    """

    def __init__(
        self,
        corpus: Corpus,
        input_format: InputFormat,
        cache: ClipCache | None = None,
        speeds: Sequence[float] = (),
    ) -> None:
        self.corpus, self.input_format, self.cache = corpus, input_format, cache or ClipCache()
        most_bytes = 4 * int(input_format.lengths(corpus).sum()) * (input_format.feature_dim or 1)
        self.fits_in_memory = most_bytes <= self.cache.memory_bytes
        kept = sorted({1.0, *speeds})
        if most_bytes * sum(1 / speed for speed in kept) > self.cache.memory_bytes:
            kept = [1.0]
        self._keys = {speed: self.cache.new_keys(len(corpus)) for speed in kept}

    def is_decoded(self, row: int) -> bool:
        return self._keys[1.0][row] in self.cache

    def longest_first(self) -> np.ndarray:
        """The rows, in an order for decoding. Remote shards that the cache cannot hold are taken in turn."""
        shards = Shards.of(self.corpus, remote_cache.limit_bytes() / 2**20)
        if not shards or shards.num_windows == 1:
            return np.argsort(-self.corpus.seconds, kind="stable")
        windows = shards.windows(np.arange(len(shards.sizes)))
        return np.lexsort((-self.corpus.seconds, np.where(shards.codes < 0, 0, windows[shards.codes])))

    def keep_remote(self) -> None:
        """Decode the remote clips now, while the cache has room, so that scoring them fetches nothing."""
        rows = np.flatnonzero(self.corpus.remote_rows).tolist() if self.cache.memory_bytes else []
        with progress_bar("Fetching clips to score", len(rows), show=bool(rows)) as advance:
            for row in rows:
                with suppress(AudioError):  # Scoring reports it.
                    self.read(row)
                advance(1)

    def read(self, row: int, speed: float = 1.0, source: Source | None = None) -> np.ndarray:
        """Several threads and processes may call this at once. The row's `source` saves looking it up."""
        source = source or self.corpus[row].source
        return self._read(row, 1.0 if self.input_format.feature_dim else speed, source, source_stamp(source))

    def _read(self, row: int, speed: float, source: Source, stamp: int) -> np.ndarray:
        keys, width = self._keys.get(speed), self.input_format.feature_dim
        if keys and (clip := self.cache.get(keys[row], stamp)) is not None:
            return clip.reshape(-1, width) if width else clip
        if speed == 1:
            clip = self._decode(row, source)
        else:
            clip = change_speed(torch.from_numpy(self._read(row, 1.0, source, stamp)), speed).numpy()
        if keys:
            self.cache.put(keys[row], stamp, clip)
        return clip

    def _decode(self, row: int, source: Source) -> np.ndarray:
        try:
            clip, rate = read_clip(source)
        except AudioError as error:  # The audit could read it, so the credentials have lapsed.
            if error.reason == "inaccessible_audio" and is_url(source.path):
                raise StoreError(f"{error} Then run the command again.") from None
            raise
        if (len(clip), rate) != (self.corpus.num_samples[row], self.corpus.sample_rates[row]):
            raise AudioError("audio_changed", f"{source.path} has changed since it was checked. Restore it.")
        return self.input_format.convert(clip, rate, name=source.path)
