"""All the audio of a run: its checked sets, a teacher's labels among them, and its streams."""

import logging
import math
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import filelock
import numpy as np

from harken.config.auto import CorpusFacts
from harken.config.experiment import Experiment
from harken.config.resolution import Recipe
from harken.data import snapshot
from harken.data.audit import audit
from harken.data.corpus import Corpus
from harken.data.reading import ReadOptions
from harken.data.screening import LeftOut, describe_losses, require_enough
from harken.data.sets import Audited, Sets, join, make_sets, unscored
from harken.data.spec import DataSpec
from harken.errors import HarkenError
from harken.inference.transcribing import PIECE_SECONDS
from harken.pretrained.source import Pretrained, pin_sources
from harken.text.normalizers import Normalizer
from harken.training.labelling import Labelling
from harken.training.runs.folder import RunFolder

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 60.0
_LEAST_PIECE_SECONDS = 6.0
_LEAST_REPLAY_SECONDS = 3600.0
_CLIP_SECONDS = 15.0  # A step replays at least one clip, and long audio is cut into about this.
_ODD_SHARE = 0.02


@dataclass(frozen=True)
class Corpora:
    sets: Sets
    streams: dict[str, Corpus]
    """`replay`, with the untouched model's text, and `unlabelled` if there is no teacher."""
    download_seconds: float

    @classmethod
    def read(
        cls, recipe: Recipe, earlier: Experiment | None, folder: RunFolder | None, devices: list[str]
    ) -> Self:
        """A resumed run gets the rows that it began with. `devices` are those on which to label."""
        draft = recipe.resolve()
        data, before = draft.data, time.monotonic()
        paths, pinned = data.locate(), pin_sources(draft, earlier)
        download_seconds = time.monotonic() - before
        if data.is_demo:
            log.info("The demo corpus is synthetic speech. Set data.train=PATH to train on your own.")
        options = ReadOptions(remap=data.remap, allow_commands=data.allow_commands)
        job = partial(Labelling, options=options, max_lost_share=data.max_lost_share)

        def manifest(labelling: Labelling) -> tuple[Path, ReadOptions]:
            if draft.trainer.fast_dev_run:
                labelling = replace(labelling, most_seconds=_TRIAL_SECONDS)
            path = labelling.manifest(folder.labels if folder else None, devices, resumes=bool(earlier))
            return path, labelling.options_for(path)

        own: dict[Path, ReadOptions] = {}
        unlabelled = job("unlabelled", list(data.unlabelled.values()))
        if draft.teacher:
            taught = replace(unlabelled, teacher=draft.teacher, min_confidence=data.min_confidence)
            labels, own_options = manifest(taught)
            paths["train"], own[labels] = paths["train"] | {"model-labelled": labels}, own_options
        audited = Audited.of(paths, data.read_options, own)
        sets = (earlier and folder and snapshot.recall(audited, folder.sets, data)) or make_sets(
            audited, data
        )
        if draft.debug:
            return cls(sets.ten_clips(), {}, download_seconds)
        if draft.teacher:
            _warn_of_two_styles(sets, data.normalizer)

        seconds, jobs = join(sets.train).seconds, []
        if data.replay:
            most = (
                3600 * data.replay_hours
                if data.replay_hours
                else _replay_seconds(recipe, sets, data.normalizer)
            )
            replay = job("replay", list(data.replay.values()), teacher=_start(pinned), most_seconds=most)
            jobs.append(replace(replay, task=getattr(draft.model, "task", None)))
        if data.unlabelled and not draft.teacher:  # A model does badly on clips far longer than it knows.
            longest = float(np.clip(seconds.max(), _LEAST_PIECE_SECONDS, PIECE_SECONDS))
            jobs.append(replace(unlabelled, piece_seconds=longest))
        streams = {each.setting: _stream(each.setting, *manifest(each), sets, data) for each in jobs}
        return cls(sets, streams, download_seconds)

    def facts(self, normalizer: Normalizer) -> CorpusFacts:
        """Audio that the model will label counts towards its size and the run's length."""
        facts, unlabelled = CorpusFacts.of(join(self.sets.train), normalizer), self.streams.get("unlabelled")
        return (
            replace(facts, hours=facts.hours + float(unlabelled.seconds.sum()) / 3600)
            if unlabelled
            else facts
        )


def _replay_seconds(recipe: Recipe, sets: Sets, normalizer: Normalizer) -> float:
    """As much as the training audio. Labelling takes time, so never more than the steps will come to."""
    facts = CorpusFacts.of(join(sets.train), normalizer)
    planned = recipe.resolve(facts)
    each_step = max(planned.data.replay_ratio * planned.batch.seconds, _CLIP_SECONDS)
    heard = each_step * (planned.trainer.max_steps or math.inf)
    return min(max(_LEAST_REPLAY_SECONDS, 3600 * facts.hours), heard)


def _start(experiment: Experiment) -> str:
    """The name of the model that a run fine-tunes."""
    if name := experiment.init_from or experiment.encoder_from:
        return name
    for part in (experiment.model, experiment.encoder):
        if isinstance(part, Pretrained):
            return str(part.folder)
    raise HarkenError(
        "data.replay holds a model to what it knew, and this one starts from nothing. Fine-tune one, as "
        "with init_from=MODEL, or give the audio as data.unlabelled."
    )


def _stream(name: str, manifest: Path, options: ReadOptions, sets: Sets, data: DataSpec) -> Corpus:
    """Its rows are kept as a run's sets are, so that a lost clip does not shift the plan."""
    checked, folder = audit(manifest, options), manifest.with_name("sets")
    corpus, left_out = checked.corpus, list(map(LeftOut, checked.problems))
    now = Audited(
        {"train": {name: corpus}, "dev": {}, "test": {}}, {"train": left_out, "dev": [], "test": []}
    )
    if recalled := snapshot.recall(now, folder, data):
        corpus, left_out = recalled.train[name], recalled.left_out["train"]
    if left_out:
        require_enough(name, left_out, corpus.seconds, data.max_lost_share, "")
        log.warning(f"{len(left_out)} rows of data.{name} are left out.\n{describe_losses(left_out)}")
    with filelock.FileLock(manifest.parent.with_suffix(".lock")):
        if not folder.exists():
            snapshot.keep(Sets({name: corpus}, {}, {}, {}), folder)
    scored = [*sets.dev.values(), *sets.test.values()]
    return unscored(f"data.{name}", corpus, scored, np.ones(len(corpus), bool))


def _warn_of_two_styles(sets: Sets, normalizer: Normalizer) -> None:
    """A model that learns both HELLO and "Hello," spends itself on telling the recordings apart."""
    *own, taught = sets.train.values()
    known = {character for part in own for text in part.texts() for character in normalizer(text)}
    counts = Counter(character for text in taught.texts() for character in normalizer(text))
    odd = {character: count for character, count in counts.most_common() if character not in known}
    if own and sum(odd.values()) > _ODD_SHARE * counts.total():
        log.warning(
            f"The teacher writes characters that your text lacks, such as {''.join(odd)[:10]!r}. If it only "
            "differs in case and punctuation, set data.normalizer=default."
        )
