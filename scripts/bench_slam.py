"""Times a SLAM-ASR training step beside a plain transformers loop, on the same parts and the same batch.

    python scripts/bench_slam.py CORPUS [--encoder NAME] [--llm NAME] [--seconds 30]

The plain loop is the usual one: the feature extractor and the encoder run at each step, and the LLM computes
logits at every position. The steps are interleaved, and each includes the backward pass and AdamW.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from harken.batch import Batch
from harken.config.auto import CorpusFacts
from harken.config.composition import compose_recipe
from harken.data.audit import audit
from harken.data.loading.clips import Clips, InputFormat
from harken.data.loading.plan import Plan
from harken.encoders.cache import FrameCache
from harken.sequences import Padded
from harken.training.optim.optimizers import build_optimizer
from harken.training.preparation import fit_to_corpus
from harken.training.process import keep_freed_memory


def plain_loss(model: Any, encoder: Any, extractor: Any, batch: Batch) -> torch.Tensor:
    clips, llm = [clip.numpy() for clip in batch.inputs.rows()], model.llm.network
    with torch.no_grad():
        if encoder.config.model_type == "whisper":
            frames = encoder.encoder(**extractor(clips, sampling_rate=16000, return_tensors="pt"))[0]
        else:
            frames = encoder(**extractor(clips, sampling_rate=16000, return_tensors="pt", padding=True))[0]
    audio = model.projector(Padded(frames, model.encoder.output_lengths(batch.inputs.lengths)))
    embed, rows, labels = llm.get_input_embeddings(), [], []
    before, after = (
        embed(torch.tensor(ids, dtype=torch.int64)) for ids in (model.prompt.before, model.prompt.after)
    )
    for speech, text in zip(audio.rows(), batch.targets.rows(), strict=True):
        answer = torch.tensor([*text, model.prompt.end])
        rows.append(torch.cat([before, speech, after, embed(answer)]))
        labels.append(torch.cat([torch.full((len(rows[-1]) - len(answer),), -100), answer]))
    inputs = Padded.from_rows(rows)
    return llm(
        inputs_embeds=inputs.data, attention_mask=inputs.mask, labels=pad_sequence(labels, True, -100)
    ).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--encoder", default="openai/whisper-tiny")
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    keep_freed_memory()
    corpus = audit(arguments.corpus).corpus
    plan = Plan([corpus.seconds], arguments.seconds, seed=1)
    steps = sorted((plan.step(step).rows for step in range(plan.steps_per_epoch)), key=len)
    corpus = corpus.select(steps[len(steps) // 2])  # A step of typical clips.
    parts = f"encoder={arguments.encoder}", f"llm={arguments.llm}"
    recipe = compose_recipe(["recipe=slam_asr", *parts, "model.link=frames", "model.ctc_weight=0"])
    experiment = recipe.resolve(CorpusFacts())
    saved = fit_to_corpus(experiment, corpus)[0]
    model, clips, rows = saved.model.train(), Clips(corpus, InputFormat(16000)), range(len(corpus))
    batch = Batch(
        [row.id for row in corpus],
        Padded.from_rows([torch.from_numpy(clips.read(row)) for row in rows]),
        Padded.from_rows(
            [torch.tensor(saved.tokenizer.encode(experiment.data.normalizer(t))) for t in corpus.texts()]
        ),
        keys=rows,
    )
    encoder = transformers.AutoModel.from_pretrained(arguments.encoder)
    extractor, cache = transformers.AutoFeatureExtractor.from_pretrained(arguments.encoder), FrameCache(2**31)

    def ours(frame_cache: FrameCache | None) -> torch.Tensor:
        model.frame_cache = frame_cache
        return model(batch).sum

    losses: dict[str, Callable[[], torch.Tensor]] = {
        "plain transformers": lambda: plain_loss(model, encoder, extractor, batch),
        "Harken, no cache": lambda: ours(None),
        "Harken": lambda: ours(cache),
    }
    optimizer, times = build_optimizer(experiment.optimizer, model), {name: [] for name in losses}
    for _ in range(1 + arguments.rounds):
        for name, loss in losses.items():
            started = time.perf_counter()
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
            times[name].append(time.perf_counter() - started)
    print(f"{len(corpus)} clips, {corpus.seconds.sum():.1f} s, {torch.get_num_threads()} threads")
    for name, seconds in times.items():
        ratios = np.divide(times["plain transformers"], seconds)[1:]
        print(
            f"{name:<20}{statistics.median(seconds[1:]):.2f} s a step, {np.median(ratios):.2f} times as fast "
            f"({ratios.min():.2f} to {ratios.max():.2f})"
        )


if __name__ == "__main__":
    main()
