"""Times a training step and an inference pass of a 13M-parameter Conformer-CTC, as peer_step.py does for peers.

    python scripts/bench_step.py [--json] [--ragged] [--profile]

The model is a recipe's, and a step is the trainer's: features, loss, backward pass, clipping and AdamW.
"""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable

import torch

from harken.batch import Batch
from harken.cli.composition import compose_recipe
from harken.models.ctc import CtcModel
from harken.sequences import Padded
from harken.training.auto import CorpusFacts
from harken.training.hardware import keep_freed_memory

SETTINGS = (
    *("recipe=ctc_conformer", "size=small", "optimizer=adamw", "optimizer.lr=1e-4"),
    *("encoder.num_layers=16", "encoder.dim=176", "encoder.num_heads=4", "encoder.kernel_size=31"),
    *("encoder.positions=relative", "encoder.dropout=0.1", "encoder.attention_dropout=0.1"),
    *("encoder.subsampling.kind=plain", "encoder.subsampling.factor=4", "encoder.subsampling.channels=176"),
)
NUM_CLASSES, RATE = 128, 16000
BUCKETED, RAGGED = (8.3, 8.5, 8.6, 8.7, 8.9, 9.0), (6, 7, 8, 9, 10, 12)


def noise_batch(seconds: tuple[float, ...]) -> Batch:
    clips = [0.1 * torch.randn(round(length * RATE)) for length in seconds]
    texts = [torch.randint(NUM_CLASSES - 1, (int(5 * length),)) for length in seconds]
    return Batch([str(length) for length in seconds], Padded.from_rows(clips), Padded.from_rows(texts))


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--ragged", action="store_true", help="a batch with 28%% padding, in place of 4%%")
    parser.add_argument("--profile", action="store_true", help="show where a training step's time goes")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    experiment = compose_recipe(SETTINGS).resolve(CorpusFacts())
    model = CtcModel(experiment.encoder.build(), [chr(0x100 + token) for token in range(NUM_CLASSES - 1)])
    optimizer, seconds = experiment.optimizer.build(model), RAGGED if arguments.ragged else BUCKETED
    batch = noise_batch(seconds)

    def step() -> None:
        loss = model(batch)
        (loss.sum / loss.count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), experiment.optimizer.clip_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    train_seconds = median_seconds(step, arguments.steps)
    if arguments.profile:
        with torch.profiler.profile() as profile:
            step()
        print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=25))
    model.eval()
    with torch.no_grad():
        infer_seconds = median_seconds(lambda: model.encoder(batch.inputs), arguments.steps)
    result = {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "train_audio_s_per_s": round(sum(seconds) / train_seconds, 2),
        "infer_audio_s_per_s": round(sum(seconds) / infer_seconds, 2),
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    lines = "\n".join(f"{name:<22}{value:,}" for name, value in result.items())
    print(json.dumps(result) if arguments.json else lines)


if __name__ == "__main__":
    main()
