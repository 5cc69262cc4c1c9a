"""Runs every command of the guides as it is written, with small parts and few steps added to `train`."""

import csv
import re
import shlex

import numpy as np
import pytest
import soundfile
from small import REPOSITORY, babble, demo_rows, family_arguments

GUIDES = sorted((REPOSITORY / "docs/guides").glob("*.md"))


def write_inputs(folder):
    for split, count in (("train", 24), ("dev", 3), ("test", 3)):
        with (folder / f"{split}.csv").open("w", newline="") as file:
            rows = [(row["audio_filepath"], row["text"], row["speaker"]) for row in demo_rows(count, split)]
            csv.writer(file).writerows([("path", "text", "speaker"), *rows])
    soundfile.write(folder / "call.wav", babble(3), 16000)
    for name in ("talks/april", "talks/may", "talks/june", "raw/march", "july"):
        write_talk(folder / name, demo_rows(4))


def write_talk(path, rows):
    """The clips, a second apart, with subtitles."""
    path.parent.mkdir(exist_ok=True)
    parts, cues = [], ["WEBVTT"]
    for row in rows:
        clip, rate = soundfile.read(row["audio_filepath"])
        start = sum(map(len, parts)) / rate
        cues.append(f"00:{start:06.3f} --> 00:{start + len(clip) / rate:06.3f}\n{row['text']}")
        parts += [clip, np.zeros(rate)]
    soundfile.write(path.with_suffix(".wav"), np.concatenate(parts), rate)
    if path.parent.name == "talks":
        path.with_suffix(".vtt").write_text("\n\n".join(cues))


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_every_command_succeeds(guide, harken_cli, hub, trained, tmp_path, monkeypatch, sweeps_in_process):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("harken.inference.retiming._LEAST_MEDIAN", 0)  # The model has hardly trained.
    text = guide.read_text().replace("\\\n", "").replace("$MODEL", str(trained))
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    commands = [shlex.split(line) for block in blocks for line in block.splitlines()]
    assert len(commands) >= 4
    for program, *arguments in commands:
        if arguments[0] == "train":
            settings = dict(item.split("=", 1) for item in arguments if "=" in item)
            family = "slam_with_head" if settings["recipe"] == "slam_asr" else settings["recipe"]
            small = family_arguments(family, hub, tmp_path / "unused")
            if "projector" in settings:
                small.remove("model.projector.hidden_dim=8")
            if "teacher" in settings:
                arguments.append("data.min_confidence=0")
            own = ("data.", "run_dir=", *(f"{key}=" for key in settings))
            arguments += [item for item in small if not item.startswith(own)]
        outcome = harken_cli(*arguments)
        assert (program, outcome.status) == ("harken", 0), f"{arguments}\n{outcome.err}"
