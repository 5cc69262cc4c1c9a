"""A run's folder: who may write to it, and whether a command continues what it holds."""

import dataclasses
import json
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

import filelock
import yaml

from harken.config.auto import CorpusFacts
from harken.config.experiment import Experiment
from harken.config.identity import differences, with_earlier_defaults
from harken.config.resolution import Recipe
from harken.console import LogFile
from harken.data import snapshot
from harken.data.audit.suspects import Suspect
from harken.data.corpus import Corpus
from harken.data.screening import LeftOut
from harken.data.sets import Sets
from harken.data.utterance import escaped
from harken.errors import HarkenError
from harken.files import naming, remove_drafts, replacing
from harken.training.runs.checkpoints import list_checkpoints, newest_whole_checkpoint, step_of

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.trained_model = path / "trained_model"
        self.labels = path / "labels"
        self.prepared = path / "prepared"
        self.sets = self.prepared / "sets"
        self.hypotheses = path / "hypotheses"
        self.metrics = path / "metrics.csv"
        self.results = path / "results.json"
        self.report = path / "report.html"
        self.left_out = path / "left_out.jsonl"
        self.suspects = path / "suspects.jsonl"
        self.config = path / "config.yaml"
        self.lock = path / ".lock"
        self._identity = path / "run.json"

    @contextmanager
    def claimed(self, *, afresh: bool = False) -> Iterator[None]:
        """Hold the folder against other runs, and copy the log to `train.log`. `afresh` forgets its run."""
        outputs = self.config, self.model, self.trained_model, self.results, self.checkpoints, self.metrics
        taken = [path for path in outputs if path.exists()]
        if taken and not self._identity.exists():
            raise HarkenError(f"{taken[0]} exists, and Harken did not write it. Choose another run_dir.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.lock, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise HarkenError(
                f"Another run is using {self.path}. Wait for it, or choose another run_dir."
            ) from None
        for path in taken if afresh else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for folder in (self.path, self.checkpoints):
            remove_drafts(folder)
        handler = LogFile(self.path / "train.log", encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger = logging.getLogger("harken")
        logger.addHandler(handler)
        try:
            yield
        except HarkenError as error:
            log.debug(f"Stopped: {error}")
            raise
        finally:
            logger.removeHandler(handler)
            handler.close()
            lock.release()

    def earlier_settings(self) -> Experiment | None:
        """Read through today's specs, so that a setting added since then takes its default."""
        settings = self.recall("settings")
        for part in ("data", "validation") if settings else ():
            settings[part]["normalizer"].setdefault("version", 1)
        return Experiment.parse(settings, str(self._identity)) if settings else None

    def require_same(self, experiment: Experiment, fingerprints: Mapping[str, Any]) -> None:
        """Refuse settings or data other than those of the run that the folder holds."""
        if not (earlier := self.earlier_settings()):
            return
        lines = [
            f"  {key}: {before} there, {now} now"
            for key, (before, now) in differences(earlier, experiment).items()
        ]
        lines += [
            f"  data.{split}: other utterances, texts or audio"
            for split, fingerprint in fingerprints.items()
            if self.recall("fingerprints")[split] != fingerprint
        ]
        if lines:
            self._refuse(*lines)

    def carry_over(self, recipe: Recipe, facts: CorpusFacts) -> Recipe:
        """So that the same command resumes a run after an upgrade that changed a recipe's defaults."""
        earlier, origin = self.earlier_settings(), self._origin(recipe)
        upgraded = origin.get("harken") != recipe.digests.get("harken")
        if not (earlier and upgraded) or origin.get("user") not in (None, recipe.digests.get("user")):
            return recipe
        asked, max_steps = recipe.resolve(facts).pinned(earlier), self.recall("max_steps")
        return with_earlier_defaults(recipe, asked, earlier, set(origin["overridden"]), max_steps)

    def _origin(self, recipe: Recipe) -> dict[str, Any]:
        """The digests with which the run began, and all that its commands have overridden."""
        origin = (self.recall("origin") or {}) if self._holds_work() else recipe.digests
        return origin | {"overridden": sorted(recipe.overridden.union(origin.get("overridden", ())))}

    def is_finished(self, max_steps: int) -> bool:
        """A callback may have ended it sooner. What is missing is made again, from the last checkpoint."""
        if list_checkpoints(self.checkpoints) and not (self.report.exists() and self.model.exists()):
            return False
        results = self.read_results()
        return results is not None and results.get("max_steps", results["steps"]) == max_steps

    def starting_point(self, max_steps: int) -> Path | None:
        """The checkpoint from which to go on to `max_steps`, or None to start from the beginning."""
        if not self._holds_work():
            return None
        planned, checkpoint = self.recall("max_steps"), newest_whole_checkpoint(self.checkpoints)
        if max_steps < planned:
            self._refuse(f"  trainer.max_steps: {planned} there, {max_steps} now")
        if self.results.exists() and not checkpoint:
            self._refuse(f"  it finished at step {planned}, and has no checkpoint to extend it from")
        if max_steps > planned:
            log.info(f"Extending the run from {planned:,} to {max_steps:,} steps. Its schedule is stretched.")
        if checkpoint:
            log.info(f"Resuming from step {step_of(checkpoint):,}.")
        return checkpoint

    def recall(self, key: str) -> Any:
        """What `describe` wrote under `key`, if the folder holds a run."""
        return self._read(self._identity).get(key) if self._holds_work() else None

    def _holds_work(self) -> bool:
        """If not, whatever started here left nothing to lose."""
        return bool(list_checkpoints(self.checkpoints)) or self.results.exists() or self.model.exists()

    def _refuse(self, *reasons: str) -> None:
        lines = [f"{self.path} holds a different run:", *reasons]
        raise HarkenError("\n".join([*lines, "Choose another run_dir, or restore these to resume that run."]))

    def describe(
        self, recipe: Recipe, asked: Experiment, final: Experiment, sets: Sets, preparation: str
    ) -> None:
        """`asked` is what a resume must repeat; `final` has the run's length and warm-up in steps."""
        if not self._holds_work():
            snapshot.keep(sets, self.sets)
        identity = {
            "origin": self._origin(recipe),
            "preparation": preparation,  # The tokenizer's folder. Another version may train it otherwise.
            "settings": asked.model_dump(mode="json"),
            "fingerprints": sets.fingerprints,
            "max_steps": final.trainer.max_steps,
            "first_stage_steps": final.schedule.first_stage_steps,
        }
        _write(self._identity, json.dumps(identity, indent=2) + "\n")
        _write(
            self.config, yaml.safe_dump(final.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        )

    def list_left_out(self, left_out: Sequence[LeftOut], *, append: bool = False) -> None:
        file, mode = self.left_out, "a" if append else "w"
        with naming(file), file.open(mode, encoding="utf-8", errors="backslashreplace") as stream:
            for item in left_out:
                row = dataclasses.asdict(item.problem) | {"seconds": item.seconds or None}
                stream.write(json.dumps(row, ensure_ascii=False) + "\n")

    def list_suspects(self, suspects: Sequence[Suspect]) -> None:
        lines = (json.dumps(row.as_json(), ensure_ascii=False) + "\n" for row in suspects)
        _write(self.suspects, escaped("".join(lines)))

    def read_suspects(self, corpus: Corpus) -> list[Suspect]:
        """Empty if the file is gone or damaged. A row's file is that in `corpus`, which may have moved."""
        key_of = itemgetter(*(names := ("id", "text", "line")))
        keys = zip(*(corpus.column(name).to_pylist() for name in names), strict=True)
        indices = {key: index for index, key in enumerate(keys)}
        try:
            listed = map(json.loads, self.suspects.read_bytes().splitlines())
            pairs = ((corpus[indices[key_of(each)]], each) for each in listed)
            return [Suspect(**each | {"file": row.file}, row=row) for row, each in pairs]
        except (OSError, ValueError, LookupError, TypeError):
            return []

    def read_results(self) -> dict[str, Any] | None:
        return self._read(self.results) if self.results.exists() else None

    def write_results(self, results: Mapping[str, Any]) -> None:
        _write(self.results, json.dumps(results, indent=2) + "\n")

    def _read(self, file: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(file.read_text(encoding="utf-8")))
        except (ValueError, TypeError):
            raise HarkenError(f"{file} is damaged. Restore it, or choose another run_dir.") from None


def _write(file: Path, text: str) -> None:
    with replacing(file) as draft:
        draft.write_text(text, encoding="utf-8")
