"""`transcribe MODEL - --chunk-ms N`: the text of the audio on standard input, as it arrives."""

import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from statistics import fmean
from typing import Any

import numpy as np
from rich.live import Live as LiveDisplay
from rich.text import Text

from harken.audio.source import Source
from harken.console import console
from harken.errors import HarkenError
from harken.inference.live import Heard, Live
from harken.inference.recognizer import Recognizer
from harken.inference.transcribing import Input, Output
from harken.inference.transcription import Alternative, Transcription

_EXAMPLE = "arecord -q -f S16_LE -r 16000 | harken transcribe MODEL - --chunk-ms 320"
# Formats that can be read from a pipe, and that name no other file.
_OPTIONS = {"format_whitelist": "wav,flac,ogg,mp3,aac,au,aiff,matroska,mpegts", "probesize": "4096"}
# A recorder that writes WAV to a pipe states a length of about 2 GB, at which FFmpeg would stop.
_MADE_UP_LENGTH = re.compile(rb"\A(RIFF....WAVE.{,256}?data)(?:..\xff\x7f|..\x00\x80)", re.DOTALL)


def standard_input(names: list[str], chunk_ms: float | None, form: str, nbest: int | None) -> Input:
    """Raise `HarkenError` unless the command can listen."""
    if len(names) > 1:
        raise HarkenError("- is standard input, and must be the only input. Transcribe the files apart.")
    if not chunk_ms or sys.stdin.isatty():
        raise HarkenError(f"- is live audio, which needs a pipe and --chunk-ms, as in: {_EXAMPLE}")
    if nbest or form == "manifest":
        raise HarkenError(
            "Live audio has no --nbest and no manifest. Save it to a file, and transcribe that."
        )
    return Input("-", Source("-", "file"))


def listen(recognizer: Recognizer, item: Input, output: Output | None) -> None:
    """Until the input ends, or Ctrl-C. With no `output`, each utterance is printed once it has ended."""
    recognizer.input_format.require(None, "Standard input")
    live: Live | None = None
    done = 0

    def show(heard: Heard) -> None:
        nonlocal done
        display.update(Text(heard.partial, "dim", no_wrap=False, overflow="fold"), refresh=True)
        for segment in () if output else heard.segments[done:]:
            print(segment.text, flush=True)
        done = len(heard.segments)

    quiet = not console.is_terminal
    display = LiveDisplay(
        console=console, transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
    )
    try:
        with nullcontext() if quiet else display, suppress(KeyboardInterrupt):
            for rate, block in _blocks():
                live = live or recognizer.listen(rate)
                show(live.feed(block))
    finally:  # What was heard before a fault is not lost.
        if live:
            show(heard := live.finish())
            if output:
                output.write([(item, _transcription(heard))])


def _blocks() -> Iterator[tuple[int, np.ndarray]]:
    """The sample rate, and (samples, channels), as soon as they are there."""
    import av  # Slow to import.

    rate = None
    try:
        with av.open(_Pipe(), "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
            floats = av.AudioResampler("fltp")
            for frame in _frames(container):
                rate = frame.sample_rate
                yield from ((rate, converted.to_ndarray().T) for converted in floats.resample(frame))
    except (av.FFmpegError, IndexError, ValueError):
        if rate:
            raise HarkenError(
                "The audio on standard input is damaged, or changes its format. Send WAV."
            ) from None
    if not rate:
        raise HarkenError(
            "Standard input holds no audio with a header, such as WAV, FLAC or Ogg. For raw samples, put "
            "`ffmpeg -f s16le -ar 16000 -i - -f wav -` before Harken in the pipe."
        )


def _frames(container: Any) -> Iterator[Any]:
    """A pipe may open or close in the middle of a frame. Any other that cannot be decoded is a fault."""
    import av

    rate, is_broken = None, False
    for packet in container.demux(audio=0):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            frames, is_broken = [], rate is not None
        for frame in frames:
            if is_broken or rate not in (None, frame.sample_rate):
                raise ValueError
            rate = frame.sample_rate
            yield frame


class _Pipe:
    """Gives whatever has arrived, where a file's `read` would wait for all that was asked."""

    _has_ended = False

    def read(self, size: int) -> bytes:
        with suppress(KeyboardInterrupt):  # It cannot pass through FFmpeg, so it ends the input.
            if not self._has_ended:
                data = sys.stdin.buffer.read1(size)  # type: ignore[union-attr]
                return _MADE_UP_LENGTH.sub(lambda found: found[1] + b"\xff" * 4, data)
        self._has_ended = True
        return b""


def _transcription(heard: Heard) -> Transcription:
    confidence = round(fmean(word.confidence for word in heard.words), 4) if heard.words else None
    return Transcription(
        heard.text, (), (Alternative(heard.text, 0.0),), heard.words, heard.segments, confidence
    )
