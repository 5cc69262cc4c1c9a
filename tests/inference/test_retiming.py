"""Loose subtitles, mended by alignment."""

import numpy as np
import pytest
import soundfile
from small import read_jsonl
from tones import reader, speech

import harken


def clock(seconds):
    return f"{int(seconds // 60):02}:{seconds % 60:06.3f}"


@pytest.mark.parametrize(("lead", "offset"), [(0, 1), (100, -20)])
def test_segments_hold_exactly_their_words_and_one_speaker(tmp_path, lead, offset):
    samples, words = speech(120)
    soundfile.write(tmp_path / "talk.wav", np.r_[np.zeros(16000 * lead), samples], 16000)
    random, lines, speakers = np.random.default_rng(0), ["WEBVTT"], {}
    for number in sorted(set(range(20)) - {0, 7, 8, 13}):
        said, shift = words[6 * number : 6 * number + 6], lead + offset + random.uniform(-1, 1)
        speakers |= dict.fromkeys(said, name := ("Ann", "Bo")[number // 3 % 2])
        text = " ".join(word.lower() for word, *_ in said)
        lines.append(f"{clock(said[0][1] + shift)} --> {clock(said[-1][2] + shift)}\n<v {name}>{text}")
    (tmp_path / "talk.vtt").write_text("\n\n".join(lines))

    (result,) = harken.align(reader(), tmp_path, segments=tmp_path / "out.jsonl", max_seconds=6)
    assert result.id == "talk.wav"
    np.testing.assert_allclose(
        [word.start - lead for word in result.words], [w[1] for w in speakers], atol=1e-3
    )
    segments, found = read_jsonl(tmp_path / "out.jsonl"), []
    for row in segments:
        start = row["offset"] - lead
        found += (inside := [word for word in words if start < word[2] and word[1] < start + row["duration"]])
        assert row["text"].upper().split() == [word for word, *_ in inside]
        assert {speakers[word] for word in inside} == {row["speaker"]}
    assert found == list(speakers)
    assert len({row["id"] for row in segments}) == len(segments)


def test_a_cue_that_is_not_said_leads_no_later_one_astray(tmp_path):
    samples, words = speech(360)
    pause = round(16000 * (words[100][1] - 0.02))
    soundfile.write(tmp_path / "talk.wav", np.insert(samples, pause, np.zeros(80_000)), 16000)
    said = [words[at : at + 10] for at in range(0, 360, 10)]
    cues = [(cue[0][1], cue[-1][2], " ".join(word for word, *_ in cue)) for cue in said]
    cues.insert(10, (cues[9][1], cues[10][0] + 0.1, false := " ".join(["CAB"] * 40)))
    lines = (f"{clock(start)} --> {clock(end)}\n{text}" for start, end, text in cues)
    (tmp_path / "talk.vtt").write_text("\n\n".join(["WEBVTT", *lines]))
    (result,) = harken.align(reader(), tmp_path)
    assert result.unheard == [false]
    expected = [start + 5 * (at >= 100) for at, (_, start, _) in enumerate(words)]
    np.testing.assert_allclose([word.start for word in result.words], expected, atol=1e-3)
    assert result.skipped == []


def test_a_cue_that_is_not_said_is_left_out_and_named(tmp_path, caplog):
    samples, words = speech(12, pauses=False)
    soundfile.write(tmp_path / "talk.wav", np.r_[samples, np.zeros(48000)], 16000)
    texts = [*(" ".join(word for word, *_ in words[at : at + 4]) for at in (0, 4, 8)), "cab cab"]
    cues = (f"{clock(at)} --> {clock(at + 1)}\n{text}" for at, text in enumerate(texts))
    (tmp_path / "talk.vtt").write_text("\n\n".join(["WEBVTT", *cues]))
    (result,) = harken.align(reader(), tmp_path, segments=tmp_path / "out.jsonl")
    assert result.unheard == ["cab cab"]
    assert "talk.wav: 'cab cab'" in caplog.text
    assert [row["text"] for row in read_jsonl(tmp_path / "out.jsonl")] == [" ".join(texts[:3])]


def test_the_text_of_another_recording_gives_no_segments(tmp_path):
    samples, words = speech(40)
    soundfile.write(tmp_path / "talk.wav", np.r_[samples[:16000], np.zeros(len(samples))], 16000)
    cues = (f"{clock(start)} --> {clock(end)}\n{word}" for word, start, end in words[10:])
    (tmp_path / "talk.vtt").write_text("\n\n".join(["WEBVTT", *cues]))
    (result,) = harken.align(reader(), tmp_path, segments=tmp_path / "out.jsonl")
    assert "hears too little" in result.error
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("opening", ["12", "«", "« 12"])
def test_what_the_model_cannot_write_stays_with_the_sentence_that_it_opens(tmp_path, opening):
    samples, words = speech(8, pauses=False)
    pause = round(16000 * (words[4][1] - 0.02))
    soundfile.write(tmp_path / "talk.wav", np.insert(samples, pause, np.zeros(160_000)), 16000)
    first, second = (" ".join(word for word, *_ in part) for part in (words[:4], words[4:]))
    texts = [f"{first}.", f"{opening} {second}"]
    cues = (f"{clock(12 * at)} --> {clock(12 * at + 1)}\n{text}" for at, text in enumerate(texts))
    (tmp_path / "talk.vtt").write_text("\n\n".join(["WEBVTT", *cues]))
    harken.align(reader(), tmp_path, segments=tmp_path / "out.jsonl")
    assert [row["text"] for row in read_jsonl(tmp_path / "out.jsonl")] == texts
