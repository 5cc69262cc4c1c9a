"""Synthesise the demo corpus: `python scripts/make_demo.py [FOLDER]`.

It needs the `espeak-ng` and `flite` programs. The same versions of those and of PyAV give the same bytes.
"""

import argparse
import io
import json
import random
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

DEMO = Path(__file__).resolve().parents[1] / "src/harken/data/corpora/demo"
SAMPLE_RATE = 16_000
MAX_CLIP_BYTES = 4096  # One disk block: a byte more would double the room that a clip takes.
MAX_CLIP_SECONDS = 2.8  # A longer clip would fit only at a bit rate that blurs it.

# Many espeak-ng variants are near copies of one another; no such pair lies across two splits. Flite has too
# few voices for a model to generalise to another, so all of them train.
ESPEAK_VOICES = {
    "train": "m1 m2 m4 m5 m8 f1 f2 f3 f5 Alex Andy Annie Diogo Gene Jacky Lee Mario Michael Nguyen antonio "
    "belinda boris iven3 max paul rob shelby steph",
    "dev": "m6 Denis anika pedro",
    "test": "m3 m7 f4 Andrea ed quincy victor",
}
FLITE_VOICES = {"train": "awb kal16 rms slt", "dev": "", "test": ""}
ACCENTS = ["en-us", "en-gb-x-rp"]
CLIPS_PER_VOICE = {"train": 28, "dev": 15, "test": 15}

# No two words sound nearly alike: there is no "to", "for", "off" or "light".
SLOTS = {
    "digit": "zero one two three four five six seven eight nine",
    "unit": "one two three four five six seven eight nine",
    "count": "two three four five six seven eight nine twenty",
    "room": "kitchen garage bedroom office",
    "colour": "red green yellow purple",
    "way": "forward backward left right",
    "pace": "quickly slowly",
}
TEMPLATES = [
    "call {digit} {digit} {digit} {digit}",
    "{unit} hundred twenty {unit}",
    "{open|close} the {room} {window|curtains} {pace}",
    "{open|close} {room} {window|curtains} number {digit}",
    "make {room} lamp {digit} {colour}",
    "make the {colour} lamp {colour}",
    "set {timer|alarm} {count} {minutes|hours}",
    "{start|cancel} {timer|alarm} number {digit}",
    "{move|turn} {way} {count} steps",
    "{move|turn} {way} {pace}",
    "{play|delete} {message|channel} {digit} {digit}",
]


def draw_sentence(split: str, rng: random.Random) -> str:
    """A sentence of `split`. Its checksum says where a command belongs, so no two splits share one."""

    def fill(slot: re.Match[str]) -> str:
        return rng.choice(SLOTS[slot[1]].split() if slot[1] in SLOTS else slot[1].split("|"))

    while True:
        command = re.sub(r"\{(.*?)\}", fill, rng.choice(TEMPLATES))
        if {0: "dev", 1: "test"}.get(zlib.crc32(command.encode()) % 7, "train") == split:
            return rng.choices([command, f"please {command}", f"{command} please"], [8, 1, 1])[0]


def speak(engine: str, voice: str, text: str, rng: random.Random) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/clip.wav"
        if engine == "espeak":
            accent = ACCENTS[zlib.crc32(voice.encode()) % len(ACCENTS)]
            style = ["-s", str(rng.randint(150, 190)), "-p", str(rng.randint(35, 65)), "-a", "60"]
            command = ["espeak-ng", "-v", f"{accent}+{voice}", *style, "-z", "-w", path, text]
        else:
            stretch, shift = rng.uniform(0.85, 1.1), rng.uniform(0.9, 1.1)
            style = ["--setf", f"duration_stretch={stretch:.3f}", "--setf", f"f0_shift={shift:.3f}"]
            command = ["flite", "-voice", voice, *style, "-t", text, "-o", path]
        subprocess.run(command, check=True)
        samples, rate = soundfile.read(path, dtype="float32")
    return soxr.resample(samples, rate, SAMPLE_RATE)


def record(speech: np.ndarray, rng: random.Random) -> np.ndarray:
    """As a microphone would hear it: at some level, between short pauses, and never in perfect silence."""
    speech = speech / np.abs(speech).max()
    loud = np.flatnonzero(np.abs(speech) > 0.005)
    pauses = [round(rng.uniform(0.08, 0.2) * SAMPLE_RATE) for _ in range(2)]
    samples = np.pad(speech[loud[0] : loud[-1] + 1], pauses) * rng.uniform(0.3, 0.7)
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 3e-4, len(samples))
    return (samples + noise).astype(np.float32)


def encode(samples: np.ndarray) -> bytes:
    """Ogg Opus at about the best bit rate that fits. libsndfile would spend a fifth of it on padding."""
    bit_rate = min(20_000, int(8 * MAX_CLIP_BYTES * SAMPLE_RATE / len(samples)))
    while True:
        file = io.BytesIO()
        with av.open(file, "w", format="ogg", options={"fflags": "+bitexact"}) as container:
            options = {"b": str(bit_rate), "application": "voip", "frame_duration": "60", "cutoff": "8000"}
            stream = container.add_stream("libopus", SAMPLE_RATE, options, layout="mono", format="flt")
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, 0
            container.mux(stream.encode(frame) + stream.encode(None))
        if len(content := file.getvalue()) <= MAX_CLIP_BYTES:
            return content
        bit_rate = int(0.98 * bit_rate * MAX_CLIP_BYTES / len(content))


def make_clip(folder: Path, split: str, engine: str, voice: str, number: int) -> dict[str, object]:
    speaker = f"{engine}-{voice.lower()}"
    name = f"{speaker}-{number:02}"
    rng = random.Random(name)
    while True:
        text = draw_sentence(split, rng)
        samples = record(speak(engine, voice, text, rng), rng)
        if len(samples) <= MAX_CLIP_SECONDS * SAMPLE_RATE:
            break
    path = f"{split}/{name}.opus"
    (folder / path).write_bytes(encode(samples))
    duration = round(soundfile.info(folder / path).duration, 3)
    return {"audio_filepath": path, "text": text, "duration": duration, "id": name, "speaker": speaker}


def make_split(folder: Path, split: str) -> None:
    (folder / split).mkdir(parents=True, exist_ok=True)
    for stale in (folder / split).glob("*.opus"):
        stale.unlink()
    rows = [
        make_clip(folder, split, engine, voice, number)
        for engine, voices in [("espeak", ESPEAK_VOICES), ("flite", FLITE_VOICES)]
        for voice in voices[split].split()
        for number in range(CLIPS_PER_VOICE[split])
    ]
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    print(f"{split}: {len(rows)} clips")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DEMO, help="its clips are replaced")
    folder = parser.parse_args().folder
    if missing := [program for program in ("espeak-ng", "flite") if not shutil.which(program)]:
        parser.error(f"install {' and '.join(missing)} first")
    for split in CLIPS_PER_VOICE:
        make_split(folder, split)


if __name__ == "__main__":
    main()
