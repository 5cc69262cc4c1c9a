"""From checked sets to a model and a loader: the tokenizer, the screening and the plan."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np
import torch

from harken.audio.reading import AudioError
from harken.batch import Languages
from harken.config.experiment import Experiment
from harken.console import progress_bar
from harken.data.corpus import Corpus
from harken.data.loading.cache import ClipCache
from harken.data.loading.clips import Clips, InputFormat
from harken.data.loading.plan import Plan
from harken.data.loading.shards import Shards
from harken.data.loading.steps import StepLoader
from harken.data.screening import LeftOut, Screening, describe_losses, require_enough, screen
from harken.data.sets import Sets, join
from harken.encoders.cache import FrameCache
from harken.errors import HarkenError
from harken.files import replacing
from harken.inference.long_audio import LongAudio
from harken.inference.model_folder import SavedModel
from harken.models import SpeechFacts
from harken.nn.weights import load_exactly, running_statistics
from harken.scoring import group_fields
from harken.text.tokenizers import Tokenizer, load_tokenizer
from harken.training.runs.folder import RunFolder
from harken.training.streams import Stream
from harken.training.warm_start import inherit_tokenizer, inherit_weights, require_no_frozen_noise

log = logging.getLogger(__name__)

_CALIBRATION_CLIPS = 1000
_SAMPLED_TEXTS, _EXAMPLE_CLIPS = 20_000, 12
_HEAD_START_SECONDS = 30  # For the first rank, whose notices are the ones that reach the log.
_SAFE_DEVICE_SECONDS = 100.0  # Where running out of memory cannot be survived: on a CPU, and under FSDP.


@dataclass(frozen=True)
class TextEncoder:
    """A class and not a closure, so that spawned workers can be sent one."""

    normalizer: Callable[[str], str]
    tokenizer: Tokenizer

    def __call__(self, text: str) -> list[int]:
        return self.tokenizer.encode(self.normalizer(text))


@dataclass
class Prepared:
    name: str
    """That of the folder which holds the tokenizer and the screening."""
    saved: SavedModel
    loader: StepLoader
    """The preflight may replace it with one whose batches fit the device."""
    num_tokens: np.ndarray
    dev: dict[str, Clips]
    test: dict[str, Clips]
    streams: Sequence[Stream] = ()

    @property
    def steps_per_epoch(self) -> int:
        """A pass over the training rows, or over the unlabelled ones if that takes longer."""
        unlabelled = [stream.loader for stream in self.streams if stream.name == "unlabelled"]
        return max(loader.plan.steps_per_epoch for loader in (self.loader, *unlabelled))


@progress_bar("Building the model", None)
def build_model(experiment: Experiment, tokenizer: Tokenizer) -> SavedModel:
    torch.manual_seed(experiment.seed)
    model = experiment.architecture.build(tokenizer)
    return SavedModel(experiment.architecture, tokenizer, model, experiment.data.normalizer)


def fit_to_corpus(experiment: Experiment, corpus: Corpus) -> tuple[SavedModel, Screening]:
    """Train a tokenizer, build the model, and find the rows that it cannot learn from."""
    data, speeds = experiment.data, experiment.augment.speeds
    texts = map(data.normalizer, corpus.texts())
    with progress_bar("Building the tokenizer", None):
        tokenizer = experiment.model.make_tokenizer(experiment.tokenizer, experiment.encoder, texts)
    saved = build_model(experiment, inherit_tokenizer(experiment, tokenizer, corpus))
    wanted = _input_format(saved)
    wanted.require(corpus.feature_dim, corpus[0].file)
    encode = TextEncoder(data.normalizer, saved.tokenizer)
    limits = data.min_seconds, data.max_seconds
    return saved, screen(corpus, wanted.lengths, speeds, encode, saved.model.reject_reason, limits)


def prepare(
    experiment: Experiment,
    sets: Sets,
    folder: RunFolder | None,
    streams: Mapping[str, Corpus] | None = None,
    *,
    writes: bool = True,
) -> Prepared:
    """Without a folder nothing is kept, and each rank does all the work."""
    for parts in filter(None, (sets.dev, sets.test)) if experiment.validation.by else ():
        group_fields(experiment.validation.by, join(parts).field_counts)  # Now, and not after training.
    corpus = join(sets.train)
    key = (folder and folder.recall("preparation")) or _preparation_name(experiment, corpus)
    if folder:
        saved, screening = _fit_once(experiment, corpus, folder.prepared / key, writes)
    else:
        saved, screening = fit_to_corpus(experiment, corpus)
    listing = str(folder.left_out) if folder else "`harken check --recipe`"
    usable = np.ones(len(corpus), bool)
    usable[list(screening.rejected)] = False
    left_out = sets.left_out | {"train": [*sets.left_out["train"], *screening.left_out(corpus).values()]}
    if folder and writes:
        folder.list_left_out([*left_out["train"], *left_out["dev"]])
    dev_seconds = join(sets.dev).seconds if sets.dev else np.zeros(0)
    for split, kept in (("train", corpus.seconds[usable]), ("dev", dev_seconds)):
        _report_losses(split, left_out[split], kept, experiment.data.max_lost_share, listing)

    model, num_tokens = saved.model, screening.num_tokens[usable]
    inherit_weights(experiment, saved)
    require_no_frozen_noise(model)
    if model.encoder.frozen_part():
        model.frame_cache = FrameCache(experiment.data.cache_mb * 2**20)

    owners = np.repeat(np.arange(len(sets.train)), [len(part) for part in sets.train.values()])
    seconds = [corpus.seconds[usable & (owners == index)] for index in range(len(sets.train))]
    for name, part in zip(sets.train, seconds, strict=True):
        if not len(part):
            raise HarkenError(
                f"The model can use no row of {name}; see {listing}. Take it out of data.train."
            )
    wanted, augment = _input_format(saved), experiment.augment
    if wanted.feature_dim and (augment.noise or augment.reverb or augment.on_device):
        raise HarkenError(
            "augment.noise, .reverb and .on_device need audio, but the corpus holds features. Unset them."
        )
    text_seconds = model.text_seconds(corpus.seconds[usable], num_tokens)
    cache = ClipCache(experiment.data.cache_mb * 2**20, experiment.data.disk_cache_mb * 2**20)
    cache_share = 1 / max(1, sum(bool(it.remote_rows.any()) for it in (corpus, *(streams or {}).values())))
    if shards := Shards.of(corpus.select(usable), experiment.data.remote_cache_mb, cache_share):
        shards.describe()
    loader = StepLoader(
        Plan(
            seconds,
            experiment.batch.seconds,
            experiment.seed,
            augment.speeds,
            experiment.data.weights,
            text_seconds,
            shards,
        ),
        Clips(corpus.select(usable), wanted, cache, () if augment.on_device else augment.speeds),
        TextEncoder(experiment.data.normalizer, saved.tokenizer),
        augment.build(wanted.sample_rate),
        _SAFE_DEVICE_SECONDS
        if experiment.batch.device_seconds == "auto"
        else experiment.batch.device_seconds,
        model.encoder.min_cost_seconds,
        model.loss_seconds(corpus.seconds[usable], num_tokens),
        model.joined_seconds(corpus.seconds[usable], num_tokens),
        model.reads_timelines,
    )
    if cache.memory_bytes and not loader.clips.fits_in_memory:
        log.info(
            f"Decoded clips may take {cache.memory_bytes / 2**20:,.0f} MB of memory (data.cache_mb), then "
            f"{cache.disk_bytes / 2**20:,.0f} MB in {cache.folder} (data.disk_cache_mb), until the run ends."
        )
    others = [
        Stream.of(name, rows, _faithful_encoder(rows, saved), loader, model, experiment, cache_share)
        for name, rows in (streams or {}).items()
    ]
    heard = [(loader, Screening({}, num_tokens, screening.token_ids))]
    heard += [(stream.loader, stream.screening) for stream in others if stream.name == "replay"]
    model.observe(_speech_facts(heard, corpus.languages, experiment.data.normalizer))
    _require_languages(saved, experiment, corpus, *sets.dev.values(), *sets.test.values())
    _require_prompts(saved, corpus.select(usable), min(experiment.augment.speeds), num_tokens)
    for scored in (*sets.dev.values(), *sets.test.values()):
        _require_prompts(saved, scored)
    for stream in others:
        model.require_languages(stream.loader.clips.corpus.languages)
    model.encoder.calibrate(clip for _, clip in _sample(loader.clips, _CALIBRATION_CLIPS))
    dev = {name: Clips(part, wanted, cache) for name, part in sets.dev.items()}
    if shards and shards.num_windows > 1:
        for clips in dev.values():
            clips.keep_remote()
    test = {name: Clips(part, wanted) for name, part in sets.test.items()}
    return Prepared(key, saved, loader, num_tokens, dev, test, others)


def restore_untouched(experiment: Experiment, saved: SavedModel) -> None:
    """Take back all that training changed. What the model observed of the corpus stays."""
    start = build_model(experiment, saved.tokenizer)
    inherit_weights(experiment, start)
    weights = {name: weight for name, weight in start.model.named_parameters() if weight.requires_grad}
    load_exactly(saved.model, weights | running_statistics(start.model), {})


def _faithful_encoder(replay: Corpus, saved: SavedModel) -> TextEncoder:
    """Replayed text keeps its case and punctuation, as far as the run's vocabulary has them."""
    for normalizer in (str, str.lower, str.upper, saved.normalizer):
        encode = TextEncoder(normalizer, saved.tokenizer)
        with suppress(HarkenError):
            for text in replay.texts():
                encode(text)
            return encode
    raise HarkenError(
        "The run's vocabulary cannot spell what the untouched model writes for data.replay. Keep the "
        "model's own with model.head=extend, or leave out data.replay."
    )


def _speech_facts(
    heard: Sequence[tuple[StepLoader, Screening]], languages: Languages, normalize: Callable[[str], str]
) -> SpeechFacts:
    seconds = [loader.clips.corpus.seconds for loader, _ in heard]
    rates = [
        np.quantile(found.num_tokens / own, 0.999) for (_, found), own in zip(heard, seconds, strict=True)
    ]
    token_ids = sorted({token for _, found in heard for token in found.token_ids})
    clips, longest = heard[0][0].clips, float(max(map(np.max, seconds)))
    rows = np.arange(0, len(clips.corpus), math.ceil(len(clips.corpus) / _SAMPLED_TEXTS))
    texts = map(normalize, clips.corpus.select(rows).texts())
    examples = ((clip, normalize(clips.corpus[row].text)) for row, clip in _sample(clips, _EXAMPLE_CLIPS))
    return SpeechFacts(token_ids, float(max(rates)), longest, languages, texts, examples)


def _sample(clips: Clips, count: int) -> Iterator[tuple[int, torch.Tensor]]:
    for row in range(0, len(clips.corpus), max(1, len(clips.corpus) // count)):
        with suppress(AudioError):  # Training will meet it too, and records it then.
            yield row, torch.from_numpy(clips.read(row))


def _require_languages(saved: SavedModel, experiment: Experiment, train: Corpus, *scored: Corpus) -> None:
    model = saved.model
    model.require_languages(train.languages)
    for corpus in scored:
        model.require_languages(corpus.languages, model.complete(experiment.validation.search))


def _require_prompts(
    saved: SavedModel, corpus: Corpus, speed: float = 1, num_tokens: np.ndarray | None = None
) -> None:
    """Rows with no `num_tokens` are only decoded, and so heard in pieces if they are long."""
    model, prompted = saved.model, corpus.column("prompt").is_valid().to_numpy()
    if "prompt" not in model.search_options or not prompted.any():
        return
    lengths = _input_format(saved).lengths(corpus, speed)
    if num_tokens is None:
        longest = LongAudio(model, saved.tokenizer, _SAFE_DEVICE_SECONDS).whole_length
        lengths, num_tokens = lengths.clip(max=longest), np.zeros(len(corpus), int)
    with progress_bar("Fitting prompts to the model", int(prompted.sum())) as advance:
        for index, row in zip(prompted.nonzero()[0], corpus.select(prompted), strict=True):
            try:
                model.require_prompt(row.prompt or "", int(lengths[index]), int(num_tokens[index]))
            except HarkenError as error:
                raise HarkenError(f"{row.place}: {error}") from None
            advance(1)


def _input_format(saved: SavedModel) -> InputFormat:
    return InputFormat(saved.model.encoder.sample_rate, saved.model.encoder.feature_dim)


def _preparation_name(experiment: Experiment, corpus: Corpus) -> str:
    data = experiment.data
    start = experiment.init_from, experiment.keep_vocabulary
    specs = experiment.tokenizer, experiment.architecture, data.normalizer, *start
    settings = repr((specs, experiment.augment.speeds, data.min_seconds, data.max_seconds))
    return hashlib.sha256((corpus.fingerprint + settings).encode()).hexdigest()[:16]


def _fit_once(
    experiment: Experiment, corpus: Corpus, folder: Path, leads: bool
) -> tuple[SavedModel, Screening]:
    """One process does the work. Other ranks, and a resumed run, read its result."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + _HEAD_START_SECONDS
    while not (leads or folder.exists() or time.monotonic() > deadline):
        time.sleep(0.05)
    with filelock.FileLock(folder.parent / ".lock"):
        if not folder.exists():
            saved, screening = fit_to_corpus(experiment, corpus)
            with replacing(folder) as draft:
                saved.tokenizer.save(draft)
                np.save(draft / "num_tokens.npy", screening.num_tokens)
                np.save(draft / "token_ids.npy", np.array(screening.token_ids, np.int64))
                (draft / "rejected.json").write_text(json.dumps(screening.rejected))
            return saved, screening
    rejected = {
        int(row): tuple(why) for row, why in json.loads((folder / "rejected.json").read_text()).items()
    }
    screening = Screening(
        rejected, np.load(folder / "num_tokens.npy"), np.load(folder / "token_ids.npy").tolist()
    )
    return build_model(experiment, load_tokenizer(folder)), screening


def _report_losses(
    split: str, left_out: list[LeftOut], kept_seconds: np.ndarray, max_share: float, listing: str
) -> None:
    if left_out:
        require_enough(split, left_out, kept_seconds, max_share, f"{listing} lists them all.")
        log.warning(
            f"{len(left_out)} of {len(left_out) + len(kept_seconds)} {split} rows have errors and are "
            f"left out; {listing} lists them all.\n{describe_losses(left_out)}"
        )
