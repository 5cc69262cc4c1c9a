"""Writes a very small run of each model family, for the tests that hold later versions to today's formats.

    python scripts/make_stored_runs.py tests/stored/FOLDER [RECIPE ...]

Add a folder for a new format or family. Never write over one: an earlier version must have made it.
"""

import json
import shutil
import sys
from functools import cache
from pathlib import Path

import torch

import harken
from harken.cli.main import main as command

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import small
import tiny_hub

NATIVE = ["encoder.dim=8", "encoder.num_heads=2", "encoder.expansion=1", "encoder.subsampling.channels=2"]
RECIPES = {
    "ctc_conformer": NATIVE,
    "ctc_attention": [*NATIVE, "tokenizer=character", "model.decoder.num_layers=1", "model.search.beam=2"],
    "transducer": [
        *(*NATIVE, "tokenizer=character", "model.loss=pruned"),
        *("model.predictor.kind=lstm", "model.predictor.dim=8", "model.joiner_dim=8"),
    ],
    "slam_asr": ["model.llm.lora.rank=1"],
    "slam_with_head": ["model.llm.lora.rank=1"],
    "finetune_ctc": ["encoder.lora.rank=1"],
    "finetune_speech_llm": ["model.lora.rank=1"],
    "finetune_transducer": ["encoder.lora.rank=1", "encoder.top_layers=1"],
    "finetune_whisper": ["model.lora.rank=1"],
}
KEPT = "model", "checkpoints", "run.json", "results.json"


def main() -> None:
    home = Path(sys.argv[1]).absolute()
    home.mkdir(parents=True)
    hub, commands = cache(lambda name: tiny_hub.save(name, home / name)), {}
    for split, count in (("train", 6), ("dev", 2), ("test", 1)):  # Copies, since the demo may be made anew.
        rows = small.demo_rows(count, split)
        files = [Path(shutil.copy(row["audio_filepath"], home)).name for row in rows]
        small.write_jsonl(
            home / f"{split}.jsonl", [row | {"audio_filepath": f} for row, f in zip(rows, files, strict=True)]
        )
    for recipe in sys.argv[2:] or RECIPES:
        run = home / recipe
        arguments = small.family_arguments(recipe, hub, home, *RECIPES[recipe], f"run_dir={run}")
        if command(["train", *arguments]):
            sys.exit(1)
        for path in run.iterdir():
            if path.name not in KEPT:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for file in (run / "checkpoints").iterdir():  # Its copy of the settings names this machine's paths.
            checkpoint = torch.load(file, weights_only=True)
            torch.save({key: value for key, value in checkpoint.items() if key != "hyper_parameters"}, file)
        (best,) = harken.load(run).transcribe(home / files[0])[0].nbest
        commands[recipe] = {"arguments": arguments, "audio": files[0], "text": best.text, "score": best.score}
    (home / "runs.json").write_text(json.dumps(commands, indent=1) + "\n")
    for file in home.rglob("*.json"):
        if str(home) in (text := file.read_text(encoding="utf-8")):
            file.write_text(text.replace(str(home), "@HOME@"), encoding="utf-8")


if __name__ == "__main__":
    main()
