"""Small audio files and manifests for tests."""

import json

import av
import numpy as np
import soundfile

_CODECS = {".m4a": "aac", ".webm": "libopus", ".mp3": "libmp3lame", ".mka": "pcm_s16le"}


def tone(seconds=1.0, rate=16_000, hertz=250.0, peak=0.5):
    return (peak * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def sweep(seconds, rate=16_000):
    """No two stretches of it are alike, so a misplaced segment shows."""
    times = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (100 * times + 150 * times**2 / seconds))).astype(np.float32)


def noise(seconds=1.0, seed=0, rate=16_000):
    """On the 16-bit grid, so that it survives WAV and FLAC exactly."""
    return (np.random.default_rng(seed).integers(-8000, 8000, round(seconds * rate)) / 32768).astype(
        np.float32
    )


def write_audio(path, samples, rate=16_000, **options):
    """The suffix chooses the format. `options` go to soundfile, or to FFmpeg's muxer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in _CODECS:
        _encode(path, samples, rate, options)
    else:
        named = {".sph": {"format": "NIST"}, ".opus": {"format": "OGG", "subtype": "OPUS"}}
        soundfile.write(path, samples, rate, **named.get(path.suffix, {}), **options)
    return path


def _encode(path, samples, rate, options):
    planes = np.ascontiguousarray(samples.reshape(len(samples), -1).T)
    layout = ("mono", "stereo")[len(planes) - 1]
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(_CODECS[path.suffix], rate=rate, layout=layout)
        stream.codec_context.options = {
            "aac_coder": "fast",
            "compression_level": "0" if path.suffix == ".webm" else "7",
        }
        stream.bit_rate = 64_000
        frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))


def keep_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    return path


def write_manifest(path, rows):
    """A row that is a string is written as it is."""
    lines = (row if isinstance(row, str) else json.dumps(row, default=str) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def clip_row(folder, name, seed, seconds=1.0, **fields):
    """Write a clip of noise, and return a manifest row for it."""
    write_audio(folder / name, noise(seconds, seed))
    return {"audio_filepath": name, "text": f"clip {seed}", **fields}
