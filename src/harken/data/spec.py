"""The `data` settings, and the paths that they stand for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    model_validator,
)

from harken.audio import remote_cache
from harken.audio.urls import location_of, require_usable, url_of
from harken.data import corpora
from harken.data.discovery import split_of, splits
from harken.data.reading import ReadOptions, Texts
from harken.errors import HarkenError
from harken.text.normalizers import Normalizer


def _name_paths(value: Any) -> Any:
    """A path or a list of paths becomes a mapping, named by as much of each path as tells them apart."""
    if value is None or isinstance(value, Mapping):
        return value or {}
    items = value if isinstance(value, list | tuple) else [value]
    if "" in items:
        raise ValueError("a path is empty, perhaps from an unset variable. Name a corpus.")
    paths = [_without_credentials(Path(str(item))) for item in items]
    parts = [(*path.absolute().parent.parts, path.absolute().name.removesuffix(".gz")) for path in paths]
    for depth in range(1, max(map(len, parts), default=0) + 1):
        names = ["-".join((*part[-depth:-1], Path(part[-1]).stem)) for part in parts]
        if len(set(names)) == len(names):
            return dict(zip(names, paths, strict=True))
    if paths:
        raise ValueError(
            "two of the paths have the same name. List each once, or name them: {a: PATH, b: PATH}."
        )
    return {}


def _without_credentials(path: Path) -> Path:
    try:
        if url := url_of(path):
            require_usable(url)
    except HarkenError as error:
        raise ValueError(str(error)) from None
    return path


Location = Annotated[
    Path, AfterValidator(_without_credentials), PlainSerializer(location_of, when_used="json")
]
NamedPaths = Annotated[dict[str, Location], BeforeValidator(_name_paths)]
SetPaths = dict[str, dict[str, Path]]
"""The named paths of "train", "dev" and "test"."""


class SplitOptions(ReadOptions):
    """`where` and `limit` choose among the training rows alone: a test set is never filtered unasked."""

    dev_where: Texts = ()
    test_where: Texts = ()

    def of_split(self, split: str) -> ReadOptions:
        options = {key: getattr(self, key) for key in ReadOptions.model_fields}
        scored = {"where": self.dev_where if split == "dev" else self.test_where, "limit": None}
        return ReadOptions(**(options if split == "train" else options | scored))


class DataSpec(SplitOptions):
    corpus: str | None = None
    """A corpus known by name. It plays no part once `train` is set."""
    root: Path | None = None
    train: NamedPaths = Field(default_factory=dict)
    dev: NamedPaths = Field(default_factory=dict)
    test: NamedPaths = Field(default_factory=dict)
    unlabelled: NamedPaths = Field(default_factory=dict)
    """Audio with no text, for a teacher or the model itself to label."""
    unlabelled_ratio: PositiveFloat = 1.0
    """With no teacher: the unlabelled audio that a step adds, as a multiple of `batch.seconds`."""
    min_confidence: float = Field(0.5, ge=0, le=1)
    """The least that a model's label must have to be trained on."""
    replay: NamedPaths = Field(default_factory=dict)
    """Audio on which a fine-tuned model must go on writing what the untouched one does."""
    replay_ratio: PositiveFloat = 0.5
    replay_hours: PositiveFloat | None = None
    """The most of it that is used. Unset, as much as there is training audio, and at least an hour."""
    weights: tuple[PositiveFloat, ...] | None = None
    """Each training corpus's share of the audio."""
    dev_share: float = Field(0.08, gt=0, lt=1)
    split_seed: NonNegativeInt = 0
    """Apart from the run's seed, so that runs with different seeds are scored on the same dev set."""
    normalizer: Normalizer = Normalizer(name="none")
    min_seconds: NonNegativeFloat = 0.0
    max_seconds: PositiveFloat | None = None
    max_lost_share: float = Field(0.1, ge=0, le=1)
    allow_overlap: bool = False
    num_workers: NonNegativeInt | Literal["auto"] = "auto"
    cache_mb: NonNegativeFloat = 2048
    disk_cache_mb: NonNegativeFloat = 102400
    remote_cache_mb: PositiveFloat | None = None
    """The disk for copies of remote shards. It decides how many are mixed at a time, and so the plan."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if not (self.train or self.corpus or self.unlabelled):
            raise ValueError("there is nothing to train on. Set data.train=PATH, or data=NAME.")
        if self.train and self.root:
            raise ValueError("root is the folder of a named corpus, and has no effect beside train. Set one.")
        return self

    @property
    def name(self) -> str:
        return "+".join(self.unlabelled if self.is_unlabelled else self.train) or str(self.corpus)

    @property
    def is_unlabelled(self) -> bool:
        """The demo is every recipe's default, and must not join a user's audio."""
        return bool(self.unlabelled) and not self.train and self.corpus in (None, "demo")

    @property
    def is_demo(self) -> bool:
        return self.corpus == "demo" and not (self.train or self.unlabelled)

    def locate(self) -> SetPaths:
        """Where each set is, after any download. A folder of splits supplies those not set by hand."""
        remote_cache.set_limit(self.remote_cache_mb)
        paths: SetPaths = {"train": {}, "dev": {}, "test": {}}
        sources = {name: _parts_of(path) for name, path in self.train.items()}
        known = {} if sources or self.is_unlabelled else {self.name: corpora.locate(self.name, self.root)}
        for name, parts in (sources or known).items():
            for part, path in parts.items():
                split = split_of(part)
                if split is None:
                    raise HarkenError(
                        f"{path} is named for no split. Set data.train, data.dev and data.test."
                    )
                paths[split][name if part == split else f"{name}-{part}" if sources else part] = path
        if self.weights and len(self.weights) != len(paths["train"]):
            listed = ", ".join(map(str, paths["train"].values()))
            raise HarkenError(f"data.weights must have one entry for each of: {listed}.")
        paths |= {"dev": self.dev or paths["dev"], "test": self.test or paths["test"]}
        for split in ("dev", "test"):
            if self.of_split(split).where and not paths[split]:
                raise HarkenError(f"data.{split}_where chooses among the rows of data.{split}. Set that too.")
        return paths

    @property
    def read_options(self) -> SplitOptions:
        return SplitOptions(**{key: getattr(self, key) for key in SplitOptions.model_fields})


def _parts_of(path: Path) -> dict[str, Path]:
    parts = splits(path)
    return parts if "train" in map(split_of, parts) else {"train": path}
