"""Small models, batches and corpora for tests."""

import json
from pathlib import Path
from string import ascii_letters

import numpy as np
import torch

from harken.batch import Batch
from harken.data.corpora import locate
from harken.encoders import ENCODERS
from harken.models.ctc import CtcModel
from harken.models.transducer import TransducerModel, TransducerSpec
from harken.sequences import Padded
from harken.testing import random_inputs

REPOSITORY = Path(__file__).resolve().parents[1]
SMALL_RUN = (
    "recipe=ctc_conformer",
    "encoder.num_layers=1",
    "encoder.dim=16",
    "encoder.dropout=0",
    "encoder.subsampling.channels=4",
    "batch.seconds=8",
    "trainer.accelerator=cpu",
    "trainer.max_steps=4",
    "trainer.log_every_steps=1",
)


def small_encoder(kind="conformer", factor=4, subsampling="depthwise", **settings):
    torch.manual_seed(0)
    subsampler = {"kind": subsampling, "factor": factor, "channels": 4}
    return ENCODERS.validate(
        {"kind": kind, "num_layers": 2, "dim": 16, "subsampling": subsampler} | settings
    ).build()


def small_model(kind="conformer", vocab_size=10, **settings):
    return CtcModel(small_encoder(kind, **settings), ascii_letters[:vocab_size])


def small_transducer(predictor="stateless", vocab_size=10, encoder="conformer", **settings):
    predictor = {"kind": predictor, "dim": 16, "num_layers": 2, "dropout": 0}
    spec = TransducerSpec(predictor=predictor, joiner_dim=16, **settings)
    return TransducerModel(small_encoder(encoder), (ascii_letters * 10)[:vocab_size], spec)


def batch_for(model, lengths, targets):
    tokens = Padded.from_rows([torch.tensor(row, dtype=torch.int64) for row in targets])
    rows = range(len(lengths))
    return Batch([f"utt-{row}" for row in rows], random_inputs(model.encoder, lengths), tokens, list(rows))


def babble(seconds):
    """Noise that swells and fades as speech does."""
    times = np.arange(seconds * 16000) / 16000
    return (np.random.default_rng(seconds).normal(0, 0.1, len(times)) * np.sin(3 * times)).astype(np.float32)


def demo_rows(count, split="train"):
    """Rows from all over the synthetic demo, with absolute paths."""
    manifest = locate("demo")[split]
    rows = read_jsonl(manifest)
    return [
        row | {"audio_filepath": str(manifest.parent / row["audio_filepath"])}
        for row in rows[:: len(rows) // count][:count]
    ]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_arguments(folder, *overrides):
    """A few steps of a very small model on 24 clips, into `folder`/run."""
    data = []
    for split, count in (("train", 24), ("dev", 4), ("test", 3)):
        manifest = folder / f"{split}.jsonl"
        if not manifest.exists():
            write_jsonl(manifest, demo_rows(count, split))
        data.append(f"data.{split}={manifest}")
    return [*SMALL_RUN, *data, f"run_dir={folder / 'run'}", *overrides]


def family_arguments(recipe, hub, folder, *overrides):
    """As `run_arguments`, for any general recipe. `slam_with_head` is `slam_asr` on wav2vec2."""
    arguments = run_arguments(folder, f"recipe={'slam_asr' if recipe == 'slam_with_head' else recipe}")
    if recipe.startswith("ctc_"):
        return [*arguments, *overrides]
    if recipe == "transducer":
        return [
            *arguments,
            "model.predictor.dim=16",
            "model.joiner_dim=16",
            "model.search.beam=1",
            *overrides,
        ]
    parts = {
        "slam_asr": lambda: [
            f"encoder={hub('whisper')}",
            f"llm={hub('llama')}",
            "model.projector.hidden_dim=8",
        ],
        "slam_with_head": lambda: [
            f"encoder={hub('wav2vec2-sure')}",
            f"llm={hub('llama')}",
            "model.projector.hidden_dim=8",
        ],
        "finetune_ctc": lambda: [f"encoder={hub('wav2vec2')}"],
        "finetune_speech_llm": lambda: [f"model.source={hub('qwen3-asr')}", "model.language=en"],
        "finetune_transducer": lambda: [f"encoder={hub('parakeet-tdt')}"],
        "finetune_whisper": lambda: [
            f"encoder={hub('whisper')}",
            "model.language=en",
            "encoder.window=true_length",
        ],
    }[recipe]()
    return [*(item for item in arguments if not item.startswith("encoder.")), *parts, *overrides]


def final_weights(run):
    """The raw weights of a run's last step."""
    return torch.load(max((run / "checkpoints").iterdir()), weights_only=True)["state_dict"]
