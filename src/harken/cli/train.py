"""`harken train`."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

import harken
from harken.config.recipes import RecipeIndex

if TYPE_CHECKING:
    from harken.training.runs.results import Run

_OVERRIDES = """\
common overrides:
  data.train=PATH          your corpus, in any supported format, or [A,B]; also data.dev= and data.test=
  data=NAME data.root=DIR  a known corpus: {data}; the default, demo, is synthetic speech
  data.unlabelled=PATH     audio with no text; teacher=MODEL labels it, or else the model in training does
  data.replay=PATH         audio on which a fine-tuned model must go on behaving as it did
  encoder=NAME             {encoder}; a hub name; or a saved model's folder
  llm=NAME, projector=NAME for slam_asr: a hub name or folder; stack, conv, linear or qformer
  init_from=MODEL          start from a saved model's weights
  size=NAME                auto, tiny, small, medium, large
  tokenizer=NAME           {tokenizer}
  optimizer=NAME           {optimizer}; optimizer.lr= is the peak learning rate
  batch.seconds=           audio for each optimizer step, over all devices
  batch.device_seconds=    the most audio on a device at a time; lower it to save memory
  trainer.max_steps=       the run's length; or trainer.max_epochs=
  trainer.devices=N        also trainer.accelerator=, .num_nodes=, .strategy=, .precision=
  run_dir=DIR              default runs/<recipe>/<data name>; the same command again resumes
  debug=overfit            fit ten clips, as a sanity check
  trainer.fast_dev_run=true  take one step and score a few rows; trainer.profiler=simple times each part
  logger=NAME              {logger}
  callbacks=NAME           {callbacks}; or callbacks.NAME._target_=CLASS for any of Lightning's or your own
  seed=N                   fixes data order, augmentation, dropout and initial weights

examples:
  harken train recipe=ctc_conformer data.train=my.jsonl
  harken train --multirun recipe=ctc_conformer seed=1,2,3 hydra/launcher=joblib"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    index = RecipeIndex()
    recipes = "\n".join(f"  {name:<30}{index.summary(name)}" for name in index.groups["recipe"])
    choices = {group: ", ".join(names) for group, names in index.groups.items()}
    parser.epilog = f"recipes, chosen with recipe=NAME:\n{recipes}\n\n{_OVERRIDES.format(**choices)}"
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="recipe=NAME, and settings to change"
    )
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="a folder with recipes of your own")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="a run for each of KEY=A,B or KEY=range(1,4)"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.multirun:
        return _sweep(arguments.overrides, arguments.config_dir)
    # The recipe is one of the overrides here.
    finished = harken.train("", overrides=arguments.overrides, config_dir=arguments.config_dir)
    if finished.results:
        _print_result(finished)
    return 0


def _sweep(overrides: list[str], config_dir: Path | None) -> int:
    from harken.training.runs.sweep import sweep  # It loads torch, which `--help` does without.

    rows, file = sweep(overrides, config_dir)
    table = Table("Run", "Dev WER", "Test WER", "Steps", "Minutes", "Overrides", box=None, pad_edge=False)
    for row in rows:
        rates = ["" if row[key] is None else f"{row[key]:.2f}" for key in ("dev_wer", "test_wer")]
        figures = ["failed", "", "", ""]
        if row["status"] == 0:
            figures = [*rates, f"{row['steps']:,}", f"{row['train_seconds'] / 60:.1f}"]
        table.add_row(str(row["run"]), *figures, row["overrides"])
    table.columns[-1].overflow = "fold"
    Console(markup=False, highlight=False, emoji=False).print("", table)
    print(f"{file} has this table, with each run's folder.")
    return max((abs(row["status"]) for row in rows if row["status"]), default=0)


def _print_result(run: "Run") -> None:
    results = run.results
    split, outcome = "test" if results["test"] else "dev", "No score, for want of a dev or test set,"
    if scores := results[split]:
        key = "wer" if scores["wer"] == scores["mixed_error_rate"] else "mixed_error_rate"
        low, high = scores[f"{key}_interval"]
        name, before = "WER" if key == "wer" else "mixed error rate", results.get(f"untouched_{split}")
        untouched = f"; untouched {before[key]:.2f}%" if before else ""
        interval = f"95% interval {low:.1f} to {high:.1f}{untouched}"
        outcome = f"{split.capitalize()} {name} {scores[key]:.2f}% ({interval})"
    if not results["best_step"]:
        print("\nTraining made the model worse on dev, so the result is the untouched model.", end="")
    print(
        f"\n{outcome} after {results['steps']:,} steps and "
        f"{results['train_seconds'] / 60:.1f} min. The model is in {run.path / 'model'}, "
        f"and {run.path / 'report.html'} explains the run."
    )
    source = run.example
    whole_file = source.storage in ("file", "features") and source.offset is None
    audio = _nearby(Path(source.path)) if whole_file else "your-recording.wav"
    print(f"Try it:\n  {shlex.join([_program(), 'transcribe', str(run.path), audio])}")


def _program() -> str:
    """`harken`, or its path when the environment that holds it is not activated."""
    own, found = Path(sys.executable).with_name("harken"), shutil.which("harken")
    return _nearby(own) if own.exists() and not (found and own.samefile(found)) else "harken"


def _nearby(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
