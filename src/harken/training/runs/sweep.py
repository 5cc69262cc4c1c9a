"""`harken train --multirun`. Hydra's sweeper chooses the runs, and its launcher says where each one goes.

Each run is a `harken train` process of its own, so one that fails leaves the rest, and the same command
resumes them all.
"""

import csv
import hashlib
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import filelock
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from harken.config.composition import Composer, as_overrides
from harken.config.recipes import RecipeIndex
from harken.console import console
from harken.errors import HarkenError, Interrupted
from harken.files import expand_home, naming, replacing
from harken.signals import handling
from harken.training.runs.folder import RunFolder

_TRAIN = sys.executable, "-m", "harken", "train"


@dataclass
class Job:
    """One run of a sweep. Its launcher may run it on another machine, so it reports through a file."""

    number: int
    overrides: list[str]
    folder: str
    host: str
    pid: int
    status: int | None = None

    def row(self) -> dict[str, Any]:
        results = (RunFolder(Path(self.folder)).read_results() if self.status == 0 else None) or {}
        return {
            "run": self.number + 1,
            "overrides": " ".join(self.overrides),
            **{
                f"{split}_wer": (results.get(split) or {}).get("mixed_error_rate")
                for split in ("dev", "test")
            },
            "steps": results.get("steps"),
            "train_seconds": results.get("train_seconds"),
            "status": self.status,
            "folder": self.folder,
        }


def sweep(overrides: Sequence[str], config_dir: Path | None) -> tuple[list[dict[str, Any]], Path]:
    """A row for each run, the best on dev first, and the file that holds the same."""
    swept = [override for override in overrides if _is_sweep(override)]
    fixed = [override for override in overrides if override not in swept]
    composer = _SweepComposer(RecipeIndex(config_dir), fixed)
    home = Path(composer.load_configuration("train", swept, RunMode.MULTIRUN).hydra.sweep.dir)
    command = [*_TRAIN, *([f"--config-dir={config_dir}"] if config_dir else [])]
    command += [override for override in fixed if not override.lstrip("+~").startswith("hydra")]
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".jobs-", dir=home.absolute()) as scratch:
        reports = Path(scratch)
        try:
            with handling(partial(_stop, reports)), naming(home):
                Hydra("harken", composer).multirun("train", partial(_run_job, command, reports), swept)
        except _JobFailed:
            pass  # The table shows it.
        except HydraException as error:
            raise HarkenError(f"The sweep cannot start: {error.__cause__ or error}") from None
        rows = [job.row() for job in _read_jobs(reports)]
    rows.sort(key=lambda row: (row["dev_wer"] is None, row["dev_wer"], row["run"]))
    with replacing(home / "sweep.csv") as draft, draft.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]) if rows else [])
        writer.writeheader()
        writer.writerows(rows)
    return rows, home / "sweep.csv"


class _SweepComposer(Composer):
    """Hydra is shown only the overrides that vary, since the others need not be in its grammar."""

    def __init__(self, index: RecipeIndex, fixed: list[str]) -> None:
        super().__init__(index)
        self._fixed = fixed

    def load_configuration(  # type: ignore[override]
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, **_: Any
    ) -> DictConfig:
        varied = [override for override in overrides if override not in self._fixed]
        chosen = (
            varied if run_mode == RunMode.RUN else [one for each in varied for one in _first_choice(each)]
        )
        recipe, config = self.compose([*self._fixed, *chosen])
        folder = recipe.resolve().folder  # A mistake in any run shows before the first one starts.
        config.hydra.overrides.task = varied
        config.hydra.overrides.hydra = []
        config.hydra.sweep.dir = str(expand_home(config.hydra.sweep.dir or folder))
        if OmegaConf.to_container(config.hydra.sweep) == {"dir": config.hydra.sweep.dir, "subdir": ""}:
            config.hydra.sweep.subdir = folder_name(chosen)
        return config


class _JobFailed(Exception):
    pass


def _run_job(command: list[str], reports: Path, _config: DictConfig) -> float:
    """Gives a sweeper the dev error rate to minimise."""
    hydra = HydraConfig.get()
    varied, folder = list(hydra.overrides.task), hydra.runtime.output_dir
    console.print(f"Run {hydra.job.num + 1}: {' '.join(varied)}", style="bold")
    place = as_overrides({"run_dir": folder, "variant": None})
    with subprocess.Popen([*command, *varied, *place, "hydra.mode=RUN"], cwd=hydra.runtime.cwd) as process:
        job = Job(hydra.job.num, varied, folder, socket.gethostname(), process.pid)
        try:
            _write_job(reports, job)
            job.status = process.wait()
        finally:
            if job.status is None:  # This process was interrupted, and the run must have time to save.
                process.terminate()
                process.wait()
    _write_job(reports, job)
    if job.status:
        raise _JobFailed(f"{' '.join(varied)} ended with status {job.status}.")
    return math.inf if (rate := job.row()["dev_wer"]) is None else float(rate)


def _stop(reports: Path, number: int, _frame: Any) -> None:
    """Let this machine's runs save first: joblib kills its processes as soon as it is interrupted."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C ends the process at once.
    running = [job for job in _read_jobs(reports) if job.status is None and job.host == socket.gethostname()]
    for job in running:
        with suppress(ProcessLookupError):
            os.kill(job.pid, signal.SIGTERM)
    for job in running:
        with filelock.FileLock(RunFolder(Path(job.folder)).lock):
            pass
    raise Interrupted(number)


def _write_job(reports: Path, job: Job) -> None:
    with replacing(reports / f"{job.number}.json") as draft:
        draft.write_text(json.dumps(asdict(job)))


def _read_jobs(reports: Path) -> list[Job]:
    return [Job(**json.loads(file.read_text())) for file in reports.glob("[0-9]*.json")]


def _is_sweep(override: str) -> bool:
    try:
        return OverridesParser.create().parse_override(override).is_sweep_override()
    except HydraException:  # A path may hold what Hydra's grammar refuses.
        return False


def _first_choice(override: str) -> list[str]:
    parsed = OverridesParser.create().parse_override(override)
    if not parsed.is_discrete_sweep():
        return []
    return [f"{parsed.get_key_element()}={next(parsed.sweep_string_iterator())}"]


def folder_name(overrides: Sequence[str]) -> str:
    """With no `=`, which Hydra could not read back. A digest keeps apart what would otherwise look alike."""
    plain = ",".join(override.lstrip("+").replace("=", "-", 1) for override in overrides)
    name = re.sub(r"[^\w.,+-]+", "_", plain)[-120:]
    return name if name == plain else f"{name}-{hashlib.sha256(plain.encode()).hexdigest()[:6]}"
