"""Checked training, dev and test sets, and the dev set that is split off where none is given."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from harken.console import progress_bar
from harken.data.audit import audit, overlap, shares_sound
from harken.data.corpus import Corpus, python_values
from harken.data.reading import ReadOptions
from harken.data.screening import LeftOut, describe_losses, describe_seconds
from harken.data.spec import DataSpec, SetPaths, SplitOptions
from harken.data.utterance import LABELLED_BY
from harken.errors import HarkenError

log = logging.getLogger(__name__)

MIN_SPEAKERS = 20
_MOST_DEV_SECONDS = 2 * 3600.0  # More would slow validation and tell no more.


@dataclass(frozen=True)
class Sets:
    train: dict[str, Corpus]
    dev: dict[str, Corpus]
    test: dict[str, Corpus]
    left_out: dict[str, list[LeftOut]]
    """The unusable rows, by split."""

    @property
    def splits(self) -> dict[str, dict[str, Corpus]]:
        return {"train": self.train, "dev": self.dev, "test": self.test}

    def ten_clips(self) -> "Sets":
        """Ten short ones, to train on and to score."""
        corpus = join(self.train)
        shorter = np.argsort(corpus.seconds, kind="stable")[: max(10, len(corpus) // 2)]
        clips = {"overfit": corpus.select(shorter[:: max(1, len(shorter) // 10)][:10])}
        log.info("debug=overfit trains on ten of those clips, and scores the same ten. Expect a WER near 0.")
        return Sets(clips, clips, {}, {"train": [], "dev": []})

    @property
    def fingerprints(self) -> dict[str, list[str]]:
        return {split: [part.fingerprint for part in parts.values()] for split, parts in self.splits.items()}


def join(parts: Mapping[str, Corpus]) -> Corpus:
    return Corpus.concat(list(parts.values()))


@dataclass(frozen=True)
class Audited:
    """The usable rows and the others, by split, before a dev set is split off."""

    corpora: dict[str, dict[str, Corpus]]
    left_out: dict[str, list[LeftOut]]

    @classmethod
    def of(cls, paths: SetPaths, options: SplitOptions, own: Mapping[Path, ReadOptions] = {}) -> Self:
        """A path that is in `own` is read with those options."""
        audited = cls({split: {} for split in paths}, {split: [] for split in paths})
        for split, parts in paths.items():
            for name, path in parts.items():
                audited.corpora[split][name], losses = _audit(path, own.get(path) or options.of_split(split))
                if not len(audited.corpora[split][name]) and split != "test":
                    raise HarkenError(f"No row of {path} can be used:\n{describe_losses(losses)}")
                audited.left_out[split] += losses
        return audited

    @property
    def num_rows(self) -> int:
        return sum(len(part) for parts in self.corpora.values() for part in parts.values())


def make_sets(audited: Audited, spec: DataSpec) -> Sets:
    train, dev, test = (audited.corpora[split] for split in ("train", "dev", "test"))
    _require_whole("data.test", audited.left_out["test"])
    Corpus.concat([*train.values(), *dev.values(), *test.values()])  # Refuses audio mixed with features.
    train = without_scored(train, [*dev.values(), *test.values()])
    for split, parts in (("dev", dev), ("test", test)):
        if parts:
            _require_no_model_labels(f"data.{split}", join(parts))
            _report_overlap(join(train), join(parts), split, spec.allow_overlap or split == "dev")
    if not dev:
        train, dev = _split_off_dev(train, spec)
        train = without_scored(train, list(dev.values()))
    if dev and not any(map(str.strip, join(dev).texts())):
        raise HarkenError(
            "The dev set has no words, so it cannot tell a good model from a bad one. Set data.dev."
        )
    sets = Sets(train, dev, test, audited.left_out)
    for split, parts in sets.splits.items():
        for name, corpus in parts.items():
            log.info(
                f"{split:<6}{name}: {len(corpus):,} utterance{'s' * (len(corpus) > 1)}, "
                f"{describe_seconds(corpus.seconds.sum())}"
            )
    return sets


@progress_bar("Splitting off a dev set", None)
def _split_off_dev(corpora: dict[str, Corpus], spec: DataSpec) -> tuple[dict[str, Corpus], dict[str, Corpus]]:
    by_people = {name: np.flatnonzero(~model_labelled(corpus)) for name, corpus in corpora.items()}
    if not (candidates := {name: rows for name, rows in by_people.items() if len(rows)}):
        log.warning(
            "Every row is model-labelled, so there is no dev set, and the run keeps its last weights. "
            "Set data.dev to speech with true text, to see it learn and keep its best."
        )
        return corpora, {}
    splittable = {name: rows for name, rows in candidates.items() if len(rows) > 1} or candidates
    held = {name: np.zeros(len(corpus), bool) for name, corpus in corpora.items()}
    for name, rows in splittable.items():
        held[name][rows], method = hold_out(corpora[name].select(rows), spec.dev_share, spec.split_seed)
        log.info(f"No dev set was given, so one is split off {name} {method}.")
    # Corpora may share clips, and one that any of them holds out must be trained on by none.
    digests = np.concatenate([corpus.array("digest")[held[name]] for name, corpus in corpora.items()])
    for name, corpus in corpora.items():
        held[name] = held[name] | (np.isin(corpus.array("digest"), digests) & (corpus.array("peak") != 0))
        if held[name].all():
            raise HarkenError(
                f"Every clip of {name} is also in the dev set that was split off. Set data.dev."
            )
    train = {name: corpus.select(~held[name]) for name, corpus in corpora.items()}
    dev = {name: corpora[name].select(rows[held[name][rows]]) for name, rows in by_people.items()}
    return train, {name: corpus for name, corpus in dev.items() if len(corpus)}


def without_scored(train: dict[str, Corpus], scored: Sequence[Corpus]) -> dict[str, Corpus]:
    """Less the model-labelled rows that hold dev or test audio, such as a transcribed part."""
    return {name: unscored(name, corpus, scored, model_labelled(corpus)) for name, corpus in train.items()}


def unscored(name: str, corpus: Corpus, scored: Sequence[Corpus], among: np.ndarray) -> Corpus:
    """`corpus`, without those rows of the mask `among` that share sound with the `scored` sets."""
    if not (scored and among.any()):
        return corpus
    shared = among.copy()
    shared[among] = shares_sound(corpus.select(among), Corpus.concat(scored))
    if shared.all():
        raise HarkenError(f"Every clip of {name} is in the dev or test set. Give it other audio.")
    if shared.any():
        log.warning(
            f"{shared.sum():,} clips of {name}, such as '{corpus.select(shared)[0].id}', hold audio of the "
            "dev or test set, and so are not trained on."
        )
    return corpus.select(~shared)


def model_labelled(corpus: Corpus) -> np.ndarray:
    fields = python_values(corpus.column("fields"))
    return np.array(
        [LABELLED_BY in (text or "") and LABELLED_BY in json.loads(text) for text in fields], bool
    )


def _require_no_model_labels(name: str, corpus: Corpus) -> None:
    if len(marked := corpus.select(model_labelled(corpus))):
        raise HarkenError(
            f"{len(marked):,} rows of {name}, such as {marked[0].place}, are model-labelled, and a score "
            f"against them is no error rate. Correct each text, and then remove its `{LABELLED_BY}`."
        )


def hold_out(corpus: Corpus, share: float, seed: int) -> tuple[np.ndarray, str]:
    """A mask of the rows to hold out, and a phrase that says how they were chosen."""
    speakers = corpus.speaker_codes
    num_speakers = len(np.unique(speakers[speakers >= 0]))
    by_speaker = num_speakers >= MIN_SPEAKERS
    # Rows with no speaker count as one, since they may well be.
    groups = np.unique(speakers, return_inverse=True)[1] if by_speaker else _clip_codes(corpus)
    seconds = np.bincount(groups, corpus.seconds)
    if len(seconds) < 2:
        raise HarkenError(
            f"{corpus[0].file} has only one usable clip, which cannot be split into a training and a "
            "dev set. Set data.dev."
        )
    wanted = min(share * seconds.sum(), _MOST_DEV_SECONDS)
    order = np.random.default_rng(seed).permutation(len(seconds))
    # A speaker who is larger than the whole set is held out only if there is no other kind.
    order = order[np.argsort(seconds[order] > wanted, kind="stable")]
    most = np.clip(np.count_nonzero(seconds <= wanted), 1, len(order) - 1)
    count = min(int(np.searchsorted(np.cumsum(seconds[order]), wanted)) + 1, int(most))
    held = np.isin(groups, order[:count])
    if by_speaker:
        return held, f"by speaker ({count} of {num_speakers})"
    return held, f"by utterance, as there are fewer than {MIN_SPEAKERS} known speakers"


def _clip_codes(corpus: Corpus) -> np.ndarray:
    """Numbers the clips in order. Copies share a number, so that no dev clip is also trained on."""
    _, firsts, codes = np.unique(corpus.array("digest"), return_index=True, return_inverse=True)
    return np.unique(firsts[codes], return_inverse=True)[1]


def read_test_set(path: Path, options: ReadOptions) -> Corpus:
    corpus, losses = _audit(path, options)
    _require_whole(str(path), losses)
    _require_no_model_labels(str(path), corpus)
    return corpus


def _require_whole(name: str, losses: list[LeftOut]) -> None:
    """A score on a part of a test set cannot be compared with any other."""
    if losses:
        raise HarkenError(
            f"{name} has rows that cannot be scored:\n{describe_losses(losses)}\n"
            "Test rows are never dropped. Mend these, or remove them yourself; `harken check` lists them all."
        )


def _audit(path: Path, options: ReadOptions) -> tuple[Corpus, list[LeftOut]]:
    checked = audit(path, options)
    for warning in checked.warnings:
        log.warning(f"{path.name}: {warning}")
    return checked.corpus, [LeftOut(problem) for problem in checked.problems]


@progress_bar("Looking for overlap", None)
def _report_overlap(train: Corpus, other: Corpus, split: str, allowed: bool) -> None:
    shared = overlap(train, other)
    if shared.audio:
        first, second = shared.audio[0]
        fact = (
            f"The audio of {len(shared.audio)} {split} utterances is also in the training data, so their "
            f"score would be too good. The first is {second.place}, which equals {first.place}."
        )
        if not allowed:
            raise HarkenError(f"{fact} Remove them from one side, or set data.allow_overlap=true.")
        log.warning(fact)
    if shared.speakers:
        log.warning(
            f"{len(shared.speakers)} of the {split} speakers, such as '{shared.speakers[0]}', are also in "
            "the training data. Expect a worse score on new voices."
        )
