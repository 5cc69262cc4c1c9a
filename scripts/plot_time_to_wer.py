"""Plots dev WER against time for a Harken run and for peers/nemo_curve.py. It needs matplotlib.

python scripts/plot_time_to_wer.py RUN/metrics.csv nemo.csv docs/time_to_wer.png
"""

import csv
import sys
from pathlib import Path

from matplotlib.figure import Figure


def read_curve(file: str) -> list[tuple[float, float]]:
    rows = csv.DictReader(Path(file).read_text().splitlines())
    return [(float(row["train_seconds"]) / 60, float(row["dev_wer"])) for row in rows if row["dev_wer"]]


def main(harken_file: str, nemo_file: str, out: str) -> None:
    harken, nemo = read_curve(harken_file), read_curve(nemo_file)
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, curve in (("Harken", harken), ("NeMo", nemo)):
        axes.plot(*zip(*curve, strict=True), ".-", label=name)
    goal = min(wer for _, wer in nemo)
    axes.axhline(goal, color="grey", linestyle=":", label="NeMo's best")
    axes.set(xlabel="Minutes", ylabel="Dev WER on AN4, %", xlim=(0, None), ylim=(0, 60))
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, dpi=110)
    for name, curve in (("NeMo", nemo), ("Harken", harken)):
        reached = next((f"after {minutes:.1f} min" for minutes, wer in curve if wer <= goal), "never")
        print(f"{name} reaches {goal:.1f} {reached}, and ends at {curve[-1][1]:.1f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
