import gzip
import json
import tracemalloc

import pytest
from clips import noise, write_audio
from hypothesis import given
from hypothesis import strategies as st

from harken import textfiles
from harken.audio.source import Source
from harken.data import discovery
from harken.errors import HarkenError

RECORDS = [
    {"id": "007", "audio_filepath": "a.wav", "text": "null"},
    {"id": "b", "audio_filepath": "b.wav", "text": "one\u2028two café"},
]
FIRST, SECOND = (json.dumps(record, ensure_ascii=False) for record in RECORDS)
CLEAN = f"{FIRST}\n{SECOND}\n"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_every_key_of_a_row_is_read(read, write, tmp_path):
    record = {"audio_filepath": "a.wav", "text": " Hi ", "offset": 1, "duration": "2.5", "channel": 1}
    (row,) = read(write("m.jsonl", lines(record | {"id": 7, "speaker": 12, "lang": "en"}))).kept
    assert (row.id, row.text, row.speaker, row.language, row.line) == ("7", " Hi ", "12", "en", 1)
    assert row.source == Source(str(tmp_path / "a.wav"), offset=1.0, duration=2.5, channel=1)


def test_features_stand_in_for_audio(read, write):
    (row,) = read(write("m.jsonl", lines({"features_filepath": "a.npy", "text": "a"}))).kept
    assert row.source.storage == "features"


@pytest.mark.parametrize("text", [5, 1.5, ["a"], None, {"a": 1}, True])
def test_text_of_the_wrong_type_is_named_by_file_line_and_field(read, write, text):
    path = write("m.jsonl", lines(RECORDS[0], {"audio_filepath": "b.wav", "text": text}))
    (problem,) = read(path).rejected
    assert problem.reason == "wrong_type"
    assert str(problem).startswith(f"{path}:2: 'text' is ")


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.encode("utf-8-sig"), id="bom"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CLEAN.replace("\n", "\r"), id="cr"),
        pytest.param(f"\n{FIRST}\n \n\n{SECOND}", id="blank lines"),
        pytest.param(f"\ufeff{FIRST}\r\n\r\n\ufeff{SECOND}\r\n", id="joined"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(CLEAN.encode("utf-16-be"), id="utf-16 with no mark"),
        pytest.param(CLEAN.encode("utf-32"), id="utf-32"),
        pytest.param(gzip.compress(CLEAN.encode()), id="gzip"),
        pytest.param(json.dumps(RECORDS, indent=2), id="array"),
        pytest.param("\n".join(json.dumps(record, indent=2) for record in RECORDS), id="indented"),
        pytest.param(CLEAN.replace('"text"', '"Text"'), id="key case"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(read, write, content):
    result = read(write("m.jsonl", content))
    assert (result.ids, result.texts, result.faults) == (["007", "b"], [r["text"] for r in RECORDS], [])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"audio_filepath": "a.wav", "text": "cut', "bad_json"),
        (b'"a string"', "bad_json"),
        (FIRST.encode() * 2, "bad_json"),
        (b'{"a":' * 20_000, "bad_json"),
        (b'{"audio_filepath": "a.wav"}', "missing_text"),
        (b'{"text": "a"}', "missing_audio"),
        (b'{"audio_filepath": "a.wav", "text": "a", "text": "b"}', "repeated_field"),
        (b'{"audio_filepath": "a.wav", "text": "caf\xe9"}', "bad_encoding"),
        (b'{"audio_filepath": "a.wav", "text": "\\ud800"}', "bad_encoding"),
        (b'{"audio_filepath": "a\\u0000.wav", "text": "a"}', "bad_path"),
        (b'{"audio_filepath": "zip://a.wav", "text": "a"}', "remote_audio"),
        (b'{"audio_filepath": "a.wav", "text": "a", "duration": NaN}', "bad_number"),
        (b'{"audio_filepath": "a.wav", "text": "a", "offset": -1}', "bad_number"),
        (b'{"audio_filepath": "a.wav", "text": "a", "channel": 0.5}', "bad_number"),
        (b'{"wav": "a.wav", "txt": "a", "start": 2, "end": 1}', "bad_segment"),
        (b'{"wav": "a.wav", "txt": "a", "start": 0, "stop": 47000, "duration": 3}', "bad_segment"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_spoils_only_itself(read, write, line, reason):
    result = read(write("m.jsonl", b"\n".join([FIRST.encode(), line, SECOND.encode()])))
    assert (result.ids, result.faults) == (["007", "b"], [(2, reason)])
    str(result.rejected[0]).encode()


def test_default_ids_tell_folders_segments_and_channels_apart(read, write):
    places = [{}, {"audio_filepath": "y/a.wav"}, {"offset": 0, "duration": 1}, {"offset": 1}, {"channel": 0}]
    path = write("m.jsonl", lines(*({"audio_filepath": "x/a.wav", "text": ""} | place for place in places)))
    assert len(set(read(path).ids)) == 5


def test_text_is_optional_for_transcribing(read, write):
    path = write("m.jsonl", lines({"audio_filepath": "a.wav"}, {"audio_filepath": "b.wav", "text": None}))
    assert read(path, need_text=False).texts == ["", ""]


def test_a_split_field_with_several_values_is_reported(read, write):
    path = write("m.jsonl", lines(RECORDS[0] | {"split": "train"}, RECORDS[1] | {"split": "test"}))
    assert "several splits" in read(path).notes


def test_each_object_of_an_array_has_its_line(read, write):
    result = read(write("m.json", json.dumps(RECORDS * 3, indent=1)))
    assert [row.line for row in result.kept] == [2, 7, 12, 17, 22, 27]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no rows"),
        (f"[\n{FIRST},\n".encode(), "never closed"),
        (f"[\n{FIRST},\n{{oops}}]".encode(), "m.jsonl:3: .* not valid JSON"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged gzip"),
        (CLEAN.encode("utf-16")[:-1], "UTF-16"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x7fELF" + bytes(50), "binary file"),
        (b"\0\0\0 ftypisom", "binary file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_of_the_whole_file_gets_its_true_cause(read, write, content, cause):
    with pytest.raises(HarkenError, match=cause):
        read(write("m.jsonl", content))


def test_a_row_past_the_limit_is_refused(read, write, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_LINE_CHARACTERS", 1000)
    with pytest.raises(HarkenError, match="limit of 1,000"):
        read(write("m.jsonl", lines({"audio_filepath": "a.wav", "text": "a" * 9000})))


@pytest.mark.parametrize("start", [b"", b"[{}"])
def test_a_gzip_bomb_is_refused(read, write, start):
    with pytest.raises(HarkenError, match="500 times its size"):
        read(write("m.jsonl.gz", gzip.compress(start + (b" " * 2**20 + b"\n") * 20)))


def test_memory_does_not_grow_with_the_rows(write):
    def peak(count):
        path = write("m.jsonl", CLEAN * count)
        tracemalloc.start()
        assert sum(1 for _ in discovery.read(path).rows) == 2 * count
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(1500) < 1.5 * peak(500)


@given(
    texts=st.lists(st.text(), min_size=1),
    escaped=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_text_is_passed_on_unchanged(read, scratch, texts, escaped, encoding):
    rows = (json.dumps({"audio_filepath": "a.wav", "text": text}, ensure_ascii=escaped) for text in texts)
    (scratch / "m.jsonl").write_bytes("\n".join(rows).encode(encoding))
    assert read(scratch / "m.jsonl").texts == texts


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3
)
KEYS = st.sampled_from(["audio_filepath", "text", "id", "speaker", "duration", "offset", "end", "channel"])


@given(records=st.lists(st.dictionaries(KEYS, VALUES).map(RECORDS[0].__or__), min_size=1, max_size=8))
def test_every_row_is_kept_or_rejected(read, scratch, records):
    (scratch / "m.jsonl").write_text(lines(*records))
    result = read(scratch / "m.jsonl")
    assert sorted(row.line for row in result.kept + result.rejected) == list(range(1, len(records) + 1))


def test_a_speaker_that_pandas_left_empty_is_unknown(read, write):
    result = read(write("m.jsonl", '{"audio_filepath": "a.wav", "text": "hi", "speaker": NaN}'))
    assert [row.speaker for row in result.kept] == [None]


@pytest.mark.parametrize(("indent", "lines"), [(None, [1, 2]), (1, [2, 7])])
def test_speechbrains_manifest_is_keyed_by_id(read, write, tmp_path, indent, lines):
    audio = str(write_audio(tmp_path / "a.flac", noise(2)))
    entries = {
        "u1": {"wav": "{data_root}/a.flac", "length": 3.0, "wrd": "one"},
        "u2": {
            "wav": {"file": "{data_root}/a.flac", "start": 8000, "stop": 24000},
            "length": 1,
            "wrd": "two",
        },
    }
    result = read(write("save/train.json", json.dumps(entries, indent=indent)))
    assert (result.ids, result.texts) == (["u1", "u2"], ["one", "two"])
    assert [row.source for row in result.kept] == [Source(audio), Source(audio, offset=0.5, duration=1.0)]
    assert [row.line for row in result.kept] == lines


@pytest.mark.parametrize(
    "audio",
    [
        {"path": "a.flac", "offset": 0.5, "duration": 1.0},
        {"path": "a.flac", "start": 0.5, "end": 1.5, "id": "tape", "sampling_rate": 16000},
        {"file": "a.flac", "start": 8000, "end": 24000},
        {"file": "a.flac", "start": 0.5, "stop": 1.5},
    ],
)
def test_a_segment_inside_the_audio_object_is_read(read, write, tmp_path, audio):
    path = str(write_audio(tmp_path / "a.flac", noise(2)))
    (row,) = read(write("m.jsonl", lines({"audio": audio | {"channel": 0}, "text": "hi"}))).kept
    assert row.source == Source(path, offset=0.5, duration=1.0, channel=0)


def test_an_unknown_time_inside_the_audio_object_is_named(read, write):
    row = {"audio": {"path": "a.flac", "t0": 0.5}, "text": "hi"}
    assert "'t0' is not read" in read(write("m.jsonl", lines(row))).notes
