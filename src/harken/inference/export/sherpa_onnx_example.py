"""Transcribes with the model in this folder. It needs only: pip install sherpa-onnx soundfile

python example.py speech.wav ...
"""

import json
import sys
from pathlib import Path

import numpy as np
import sherpa_onnx
import soundfile


class Recognizer:
    def __init__(self, folder: Path = Path(__file__).parent, **options: object) -> None:
        self.model = json.loads((folder / "sherpa.json").read_text(encoding="utf-8"))
        files = {name: str(folder / file) for name, file in self.model["files"].items()}
        create = getattr(getattr(sherpa_onnx, self.model["class"]), self.model["constructor"])
        self.recognizer = create(**files, **{"num_threads": 1, **self.model["options"], **options})

    def transcribe(self, samples: np.ndarray, sample_rate: int) -> str:
        """`samples` are mono, from -1 to 1. sherpa-onnx resamples them."""
        if len(samples) < self.model["frame_seconds"] * sample_rate:
            return ""
        stream = self.recognizer.create_stream()
        stream.accept_waveform(sample_rate, samples)
        if not (chunk_ms := self.model["chunk_ms"]):
            self.recognizer.decode_stream(stream)
            return " ".join(stream.result.text.split())
        # With a microphone, call accept_waveform and the loop below for each piece. Only whole chunks are
        # decoded, so at the end silence fills the last one, and the frames that it reads ahead.
        seconds = -len(samples) / sample_rate % (chunk_ms / 1000) + self.model["frame_seconds"] + 0.005
        stream.accept_waveform(sample_rate, np.zeros(round(seconds * sample_rate), np.float32))
        stream.input_finished()
        while self.recognizer.is_ready(stream):
            self.recognizer.decode_stream(stream)
        return " ".join(self.recognizer.get_result(stream).split())


if __name__ == "__main__":
    recognizer = Recognizer()
    for name in sys.argv[1:]:
        audio, rate = soundfile.read(name, dtype="float32", always_2d=True)
        print(recognizer.transcribe(audio.mean(1), rate), flush=True)
