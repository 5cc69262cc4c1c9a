"""Trains NeMo's Conformer-CTC on AN4 for a fixed time, and writes its dev WER against the clock.

    harken convert AN4/etc/an4_train.transcription an4.jsonl
    $PEERS_DIR/nemo/bin/python scripts/peers/nemo_curve.py an4.jsonl RUN nemo.csv --lr 1e-3 --batch-seconds 15

RUN is a finished `ctc_conformer` run on AN4, whose dev speakers are held out here too. The model is NeMo's
conformer_ctc_bpe configuration at the depth and width of Harken's `tiny`. Its own masks keep it from
learning in so short a run, so it gets lighter ones, which start late. It also gets Harken's data: whole
words as tokens, seven speeds and bucketed batches, all made before its clock starts, which also stops for
validation.
"""

import argparse
import json
import math
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

import soundfile
import soxr
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

os.environ.update(WANDB_MODE="disabled", HF_HUB_OFFLINE="1", OTEL_SDK_DISABLED="true", DO_NOT_TRACK="1")
RATE, WARMUP_SHARE, UNMASKED_SHARE, NUM_POINTS = 16000, 0.1, 0.3, 15
SPEEDS = 0.85, 0.9, 0.95, 1, 1.05, 1.1, 1.15
FAST_CONFORMER = {
    "subsampling": "dw_striding",
    "subsampling_factor": 8,
    "subsampling_conv_channels": 32,
    "conv_kernel_size": 15,
}
Example = tuple[Tensor, list[str]]


def build(words: list[str], fast_conformer: bool) -> nn.Module:
    from nemo.collections.asr.models import EncDecCTCModel
    from omegaconf import OmegaConf

    parts = {
        "preprocessor": (
            "AudioToMelSpectrogramPreprocessor",
            {"features": 80, "n_fft": 512, "window_size": 0.025, "pad_to": 0},
        ),
        "spec_augment": (
            "SpectrogramAugmentation",
            {"freq_masks": 2, "freq_width": 16, "time_masks": 5, "time_width": 8},
        ),
        "encoder": (
            "ConformerEncoder",
            {
                "feat_in": 80,
                "n_layers": 4,
                "d_model": 96,
                "n_heads": 4,
                "dropout_emb": 0.0,
                "dropout_att": 0.1,
            }
            | (FAST_CONFORMER if fast_conformer else {}),
        ),
        "decoder": ("ConvASRDecoder", {"feat_in": 96, "num_classes": len(words), "vocabulary": words}),
    }
    config = {
        key: {"_target_": f"nemo.collections.asr.modules.{name}", **settings}
        for key, (name, settings) in parts.items()
    }
    return EncDecCTCModel(OmegaConf.create({"sample_rate": RATE, "labels": words, **config}))


def read(row: dict[str, str], speed: float) -> Example:
    samples, rate = soundfile.read(row["audio_filepath"], dtype="float32")
    return torch.from_numpy(soxr.resample(samples, rate * speed, RATE)), row["text"].split()


def batches(examples: list[Example], seconds: float = 30) -> Iterator[list[Example]]:
    batch: list[Example] = []
    for example in sorted(examples, key=lambda example: len(example[0]) * random.uniform(0.95, 1.05)):
        batch.append(example)
        if sum(len(clip) for clip, _ in batch) >= seconds * RATE:
            yield batch
            batch = []
    yield from filter(None, [batch])


def padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])


def forward(model: nn.Module, batch: list[Example]) -> tuple[Tensor, Tensor, Tensor]:
    clips, lengths = padded([clip for clip, _ in batch])
    return model(input_signal=clips, input_signal_length=lengths)


@torch.no_grad()
def dev_wer(model: nn.Module, dev: list[Example], words: list[str]) -> float:
    from nemo.collections.asr.metrics.wer import word_error_rate

    heard, said = [], []
    for batch in batches(dev):
        _, lengths, best = forward(model.eval(), batch)
        for row, length, (_, text) in zip(best, lengths, batch, strict=True):
            heard.append(
                " ".join(words[token] for token in row[:length].unique_consecutive() if token < len(words))
            )
            said.append(" ".join(text))
    model.train()
    return 100 * word_error_rate(heard, said)


def train(examples: list[list[Example]], dev: list[Example], options: argparse.Namespace) -> Iterator[str]:
    """`examples` holds each utterance at every speed."""
    words = sorted({word for versions in examples for word in versions[0][1]})
    model, ids = (
        build(words, options.fast_conformer).train(),
        {word: index for index, word in enumerate(words)},
    )
    lr, seconds = options.lr, 60 * options.minutes
    optimizer = torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.98), weight_decay=1e-3)
    masks, spent, steps, points = model.spec_augmentation, 0.0, 0, 0
    while True:
        epoch = list(batches([random.choice(versions) for versions in examples], options.batch_seconds))
        for batch in random.sample(epoch, len(epoch)):
            start, done = time.perf_counter(), spent / seconds
            optimizer.param_groups[0]["lr"] = lr * min(
                done / WARMUP_SHARE, (1 + math.cos(math.pi * done)) / 2
            )
            model.spec_augmentation = masks if done > UNMASKED_SHARE else None
            log_probs, lengths, _ = forward(model, batch)
            targets, counts = padded([torch.tensor([ids[word] for word in text]) for _, text in batch])
            optimizer.zero_grad()
            model.loss(
                log_probs=log_probs, targets=targets, input_lengths=lengths, target_lengths=counts
            ).backward()
            optimizer.step()
            spent, steps = spent + time.perf_counter() - start, steps + 1
            if spent >= (points + 1) * seconds / NUM_POINTS:
                yield f"{steps},{spent:.1f},{dev_wer(model, dev, words):.2f}"
                if (points := points + 1) == NUM_POINTS:
                    return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("manifest", "run", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--batch-seconds", type=float, default=30)
    parser.add_argument("--fast-conformer", action="store_true", help="subsample as Harken does on AN4")
    parser.add_argument("--minutes", type=float, default=15)
    arguments = parser.parse_args()
    random.seed(1)
    torch.manual_seed(1)
    (scored,) = arguments.run.glob("hypotheses/dev-*.jsonl")
    held_out = {json.loads(line)["id"] for line in scored.read_text().splitlines()}
    rows = [json.loads(line) for line in arguments.manifest.read_text().splitlines()]
    examples = [[read(row, speed) for speed in SPEEDS] for row in rows if row["id"] not in held_out]
    dev = [read(row, 1) for row in rows if row["id"] in held_out]
    with arguments.out.open("w", buffering=1) as out:
        out.write("step,train_seconds,dev_wer\n")
        for line in train(examples, dev, arguments):
            out.write(line + "\n")


if __name__ == "__main__":
    main()
