"""Runs Harken and each installed peer in turn, several times over, and prints their ratios to the first peer.

    scripts/peers/install.sh nemo espnet speechbrain transformers torchaudio
    python scripts/bench_peers.py
    python scripts/bench_peers.py --peers torchaudio transformers --device cuda --size large --copies 20

Each ratio is taken within a round, so that a machine whose speed drifts affects both sides alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from peers.workload import Workload, add_arguments

SCRIPTS = Path(__file__).parent
PEERS_DIR = Path(os.environ.get("PEERS_DIR") or Path(tempfile.gettempdir(), "harken-peers"))
PEERS = "nemo", "espnet", "speechbrain", "transformers", "torchaudio"
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
OWN_MODEL = "Harken, with its own model"
Figures = dict[str, float]


def run(command: list[object], options: list[str], environment: dict[str, str] | None = None) -> Figures:
    process = subprocess.run(
        [*map(str, command), *options], env=os.environ | (environment or {}), capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{process.stderr[-2000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def one_round(peers: list[str], options: list[str], work: Workload) -> dict[str, Figures]:
    step = SCRIPTS / "peers/step.py"
    harken = [sys.executable, SCRIPTS / "bench_step.py", "--json"]
    results = {"Harken": run(harken, options)}
    if work.device == "cuda":  # Only that model can use variable-length attention.
        results[OWN_MODEL] = run([*harken, "--own-model"], options)
    for peer in peers:
        command = [PEERS_DIR / peer / "bin/python", step, peer]
        results[peer] = run(command, options)
        if peer == "nemo":
            results["nemo, with Harken's allocator setting"] = run(command, options, KEEP_FREED_MEMORY)
    rate = run([sys.executable, step, "gemm"], options)["gflops"] * sum(work.seconds)
    limits = {"The limit": rate / work.train_gflop()}
    if OWN_MODEL in results:
        limits["The limit for that model"] = rate / work.train_gflop(own_model=True)
    for name, limit in limits.items():
        results[name] = {"train_audio_s_per_s": limit, "infer_audio_s_per_s": 3 * limit}
    print(json.dumps(results), file=sys.stderr)
    return results


def cell(rounds: list[dict[str, Figures]], name: str, base: str, key: str) -> str:
    if key not in rounds[0][name]:
        return ""
    ratios = [each[name][key] / each[base][key] for each in rounds]
    value = statistics.median(each[name][key] for each in rounds)
    spread = f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f}), "
    return spread * (name != base) + f"{value:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--peers", nargs="+", choices=PEERS, default=[p for p in PEERS if (PEERS_DIR / p).is_dir()]
    )
    parser.add_argument("--rounds", type=int, default=3)
    own, options = parser.parse_known_args()
    add_arguments(parser)
    work = Workload.start(parser.parse_args())
    if not own.peers:
        sys.exit(f"{PEERS_DIR} holds no peer. Run scripts/peers/install.sh, or set PEERS_DIR.")
    rounds = [one_round(own.peers, options, work) for _ in range(own.rounds)]
    keys = (
        "train_audio_s_per_s",
        "infer_audio_s_per_s",
        "peak_rss_mb" if work.device == "cpu" else "peak_device_mb",
    )
    print("| | Training, audio s/s | Inference, audio s/s | Peak memory, MB |\n|---|---|---|---|")
    for name in rounds[0]:
        print(f"| {name} | {' | '.join(cell(rounds, name, own.peers[0], key) for key in keys)} |")


if __name__ == "__main__":
    main()
