import json

import pytest

from harken.audio.source import Source

SOURCES = [
    {"type": "file", "channels": [0], "source": "/mono.wav"},
    {"type": "file", "channels": [1, 2], "source": "/stereo.wav"},
]
RECORDING = {"id": "r", "sources": SOURCES, "duration": 60}
SUPERVISION = {"id": "s", "recording_id": "r", "start": 1.5, "duration": 2, "channel": 0, "text": "a"}
CUT = {"id": "c", "type": "MonoCut", "start": 10, "duration": 5, "recording": RECORDING}


def lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    ("channel", "path", "index"),
    [(0, "/mono.wav", None), (2, "/stereo.wav", 1), ([1, 2], "/stereo.wav", None)],
)
def test_a_supervision_is_placed_within_its_cut_and_its_channels_file(read, write, channel, path, index):
    cut = CUT | {"supervisions": [SUPERVISION | {"channel": channel}]}
    (row,) = read(write("cuts.jsonl", lines(cut))).kept
    assert row.source == Source(path, offset=11.5, duration=2, channel=index)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"type": "MixedCut"}, "unsupported_audio"),
        ({"recording": RECORDING | {"transforms": [{"name": "Speed"}]}}, "unsupported_audio"),
        ({"recording": None}, "missing_audio"),
        ({"supervisions": []}, "missing_text"),
        ({"supervisions": [SUPERVISION | {"text": 5}]}, "wrong_type"),
        ({"supervisions": [SUPERVISION | {"channel": 7}]}, "bad_channel"),
        ({"start": "soon"}, "bad_row"),
    ],
)
def test_a_cut_that_cannot_be_read_faithfully_is_a_problem(read, write, change, reason):
    assert read(write("cuts.jsonl", lines(CUT | {"supervisions": [SUPERVISION]} | change))).faults == [
        (1, reason)
    ]


def test_recordings_and_supervisions_are_read_from_either_file_or_their_folder(read, write, tmp_path):
    recordings = write("x_recordings_train.jsonl", lines(RECORDING))
    supervisions = write(
        "x_supervisions_train.jsonl", lines(SUPERVISION, SUPERVISION | {"recording_id": "gone"})
    )
    for path in (recordings, supervisions, tmp_path):
        result = read(path)
        assert [row.source for row in result.kept] == [Source("/mono.wav", offset=1.5, duration=2)]
        assert result.faults == [(2, "missing_audio")]
        assert {recordings, supervisions} <= set(result.depends_on)


def test_recordings_alone_can_be_transcribed(read, write):
    assert read(write("audio.jsonl", lines(RECORDING)), need_text=False).ids == ["r"]
