"""Measures training on a GPU, for the `large` Conformer-CTC and for every family. It needs no network.

    python scripts/bench_gpu.py --json                 # as many parts as fit in --minutes
    python scripts/bench_gpu.py --parts 'run-*'        # --list names them, in their order
    python scripts/bench_gpu.py --dry-run              # counts only, with no GPU
    python scripts/bench_gpu.py --device cpu --small   # tries the script itself

Each part is a process with a time limit. It appends to results.jsonl as it goes, and logs beside that.
"""

import argparse
import importlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gpu.paths import PATHS

PEERS = "torchaudio", "transformers"
_WHOLE = "schedule.first_stage_share=0"  # No steps in which only the head trains.
FAMILIES = {
    "parakeet_ctc": ("finetune_ctc", "encoder=@parakeet", "encoder.lora=true", "tokenizer=bpe", _WHOLE),
    "parakeet_tdt": ("finetune_transducer", "encoder=@parakeet-tdt", "encoder.lora=true"),
    "wav2vec2": ("finetune_ctc", "encoder=@wav2vec2", _WHOLE),
    "w2v_bert": ("finetune_ctc", "encoder=@w2v-bert", _WHOLE),
    "whisper": ("finetune_whisper", "encoder=@whisper", "model.language=en"),
    "slam_asr": ("slam_asr", "encoder=@whisper", "llm=@llama", "schedule.first_stage_share=0.25"),
    "slam_ctc_link": ("slam_asr", "encoder=@parakeet", "llm=@llama", "schedule.first_stage_share=0.25"),
    "speech_llm": ("finetune_speech_llm", "model.source=@qwen3-asr", "model.language=en"),
    **{recipe: (recipe,) for recipe in ("ctc_conformer", "ctc_attention", "ctc_transformer", "ctc_lstm")},
    "transducer": ("transducer",),
    "streaming": ("ctc_conformer", "encoder.streaming=true"),
}
_LEAST_SECONDS = 30  # A part would not get past its imports in less.


class Part(NamedTuple):
    function: str
    arguments: tuple[str, ...] = ()
    limit_seconds: int = 300


PARTS = {  # The first ones give the summary.
    "step": Part("timing.step", limit_seconds=420),
    "shapes": Part("counting.shapes", limit_seconds=600),
    **{name: Part("timing.peer", (name,)) for name in PEERS},
    "run-to-the-end": Part("runs.beside_bare_step", limit_seconds=540),
    **{f"step-without-{name}": Part("timing.step", (name,), 420) for name in ("all", *PATHS)},
    **{f"run-{name}": Part("runs.short", arguments) for name, arguments in FAMILIES.items()},
    **{f"run-{n}-workers": Part("runs.start_of_long", (f"data.num_workers={n}",), 420) for n in (2, 16)},
    "run-fp16": Part("runs.start_of_long", ("trainer.precision=16-mixed",), 420),
    "traffic": Part("counting.traffic"),
    **{f"traffic-without-{name}": Part("counting.traffic", (name,)) for name in ("all", *PATHS)},
}
SIMULATED = [name for name, part in PARTS.items() if part.function.startswith("counting.")]


def append_result(out: Path, part: str, **figures: Any) -> None:
    with (out / "results.jsonl").open("a") as stream:
        print(json.dumps({"part": part} | figures), file=stream)


def run_here(name: str, arguments: argparse.Namespace) -> None:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))  # For its small models and corpora.
    from gpu.work import Work

    module, function = PARTS[name].function.split(".")
    settings = {key: getattr(arguments, key) for key in ("device", "small", "steps", "overrides", "corpus")}
    work = Work(**settings, scratch=arguments.scratch, report=partial(append_result, arguments.out, name))
    getattr(importlib.import_module(f"gpu.{module}"), function)(work, *PARTS[name].arguments)


def run_apart(name: str, argv: list[str], out: Path, seconds: float) -> None:
    log = out / f"{name}.log"
    env = os.environ | {"HF_HUB_OFFLINE": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if name in SIMULATED else {})
    with log.open("w") as stream:
        command = [sys.executable, "-u", __file__, *argv, "--here", name]
        process = subprocess.Popen(command, stdout=stream, stderr=stream, env=env, process_group=0)
    try:
        if status := process.wait(seconds):
            ending = log.read_text(errors="replace")[-300:].strip()
            append_result(out, name, error=f"status {status}; see {log}: {ending}")
    except subprocess.TimeoutExpired:
        append_result(out, name, error=f"stopped after {seconds:.0f} s; see {log}")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_all(argv: list[str], arguments: argparse.Namespace, on_gpu: bool) -> dict[str, dict[str, Any]]:
    """The figures of each part that there was time to start."""
    deadline = time.monotonic() + 60 * (arguments.minutes or (9.5 if on_gpu else math.inf))
    (results := arguments.out / "results.jsonl").touch()
    parts = {}
    for name in arguments.parts:
        if (left := deadline - time.monotonic()) < _LEAST_SECONDS:
            print("Out of time. Go on with: --parts", *arguments.parts[len(parts) :], file=sys.stderr)
            break
        earlier = len(results.read_text().splitlines())
        limit = PARTS[name].limit_seconds * (1 if on_gpu else 4)  # On a CPU it only guards against a hang.
        run_apart(name, [*argv, "--scratch", str(arguments.scratch)], arguments.out, min(left, limit))
        rows = map(json.loads, results.read_text().splitlines()[earlier:])
        parts[name] = {key: value for row in rows for key, value in row.items() if key != "part"}
        print(f"{name}: {line(parts[name])}", file=sys.stderr, flush=True)
    return parts


def summarize(parts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Waits are the device's if it was timed, and else the simulator's. A peer counts at its best."""
    step, counted = parts.get("step", {}), parts.get("traffic", {})
    rate = step.get("audio_s_per_s")
    peers = [parts.get(name, {}).get(f"{kind}audio_s_per_s") for name in PEERS for kind in ("", "repeated_")]
    return {key: step.get(key) for key in ("device", "audio_s_per_s", "share_of_peak")} | {
        "distinct_shapes": parts.get("shapes", {}).get("distinct_shapes"),
        "syncs_per_step": step.get("syncs_per_step", counted.get("syncs_per_step")),
        "traffic_gb": counted.get("traffic_gb"),
        "ratio_to_faster_peer": rate / max(peers) if rate and all(peers) else None,
    }


def line(figures: dict[str, Any]) -> str:
    plain = {key: value for key, value in figures.items() if value is not None and type(value) is not dict}
    return ", ".join(
        f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}" for key, value in plain.items()
    )


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for the bare step; they must not resize the model")
    add("--json", action="store_true")
    add("--dry-run", action="store_true", help="count shapes, waits and memory traffic on a simulated H100")
    add("--parts", nargs="+", metavar="PATTERN", help="in the order given")
    add("--list", action="store_true", help="name the parts")
    add("--minutes", type=float, help="for all parts together; on a GPU 9.5, and otherwise no limit")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--small", action="store_true", help="very small models and steps")
    add("--steps", type=int, help="to time, to train or to count shapes in; by default 20, 40 and an epoch")
    add("--corpus", type=Path, help="for the runs; by default the demo's clips, joined")
    add("--out", type=Path, default=Path("runs/bench_gpu"), help="default %(default)s")
    add("--here", choices=PARTS, metavar="PART", help="run one part in this process, as for a debugger")
    add("--scratch", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    offered, names = SIMULATED if arguments.dry_run else PARTS, []
    usual = [name for name in offered if arguments.list or not name.startswith("traffic-without")]
    for pattern in arguments.parts or usual:
        if not (matches := [name for name in offered if fnmatch(name, pattern)]):
            parser.error(f"no part matches '{pattern}'. The parts are: {', '.join(offered)}.")
        names += matches
    arguments.parts = [arguments.here] if arguments.here else list(dict.fromkeys(names))
    return arguments


def main(argv: list[str]) -> int:
    arguments = parse(argv)
    if arguments.list:
        print(*arguments.parts, sep="\n")
        return 0
    on_gpu = arguments.device == "cuda" and not set(arguments.parts) <= set(SIMULATED)
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. Use --dry-run, or --device cpu --small.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        arguments.scratch = arguments.scratch or Path(scratch)
        if arguments.here:
            run_here(arguments.here, arguments)
            return 0
        parts = run_all(argv, arguments, on_gpu)
    summary, not_run = summarize(parts), arguments.parts[len(parts) :]
    print(json.dumps(summary | {"parts": parts, "not_run": not_run}) if arguments.json else line(summary))
    return int(any("error" in part or part.get("fell_back") for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
