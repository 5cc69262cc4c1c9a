"""Transcribes with the model in this folder. It needs only onnxruntime and NumPy.

python example.py speech.wav ...
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
import onnxruntime


class Recognizer:
    def __init__(self, folder: Path = Path(__file__).parent) -> None:
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")
        self.vocabulary = json.loads((folder / "vocabulary.json").read_text(encoding="utf-8"))

    def transcribe(self, clips: list[np.ndarray]) -> list[str]:
        """Each clip is mono, from -1 to 1, at the vocabulary's `sample_rate`."""
        lengths = np.array([len(clip) for clip in clips], np.int64)
        audio = np.zeros((len(clips), max(lengths), *clips[0].shape[1:]), np.float32)
        for row, clip in zip(audio, clips, strict=True):
            row[: len(clip)] = clip
        log_probs, frame_lengths = self.session.run(None, {"audio": audio, "lengths": lengths})
        texts = []
        for best, length in zip(log_probs.argmax(-1), frame_lengths, strict=True):
            merged = best[:length][np.diff(best[:length], prepend=-1) != 0]
            pieces = [
                self.vocabulary["pieces"][token] for token in merged if token != self.vocabulary["blank"]
            ]
            texts.append(" ".join("".join(pieces).split()))
        return texts

    def read_wav(self, path: str) -> np.ndarray:
        with wave.open(path) as file:
            if (file.getframerate(), file.getsampwidth()) != (self.vocabulary["sample_rate"], 2):
                sys.exit(f"{path} must be 16-bit at {self.vocabulary['sample_rate']} Hz.")
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
            return samples.reshape(-1, file.getnchannels()).mean(1) / 32768


if __name__ == "__main__":
    recognizer = Recognizer()
    for name in sys.argv[1:]:
        print(*recognizer.transcribe([recognizer.read_wav(name)]))
