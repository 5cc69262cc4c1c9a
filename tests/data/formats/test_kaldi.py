import pytest

from harken.audio.source import Source
from harken.errors import HarkenError


def test_segments_take_their_recording_times_and_speaker(read, write, tmp_path):
    audio = str(write("audio/long one.wav"))
    write("data/wav.scp", "rec audio/long one.wav\n")
    write("data/segments", "u1 rec 0.1 0.3\nu2 rec 2 -1 1\n")
    write("data/utt2spk", "u1 anna\nu2 bob\n")
    write("data/text", "u1 two  words\nu2\n")
    assert [(row.text, row.speaker, row.source) for row in read(tmp_path / "data").kept] == [
        ("two  words", "anna", Source(audio, offset=0.1, duration=0.2)),
        ("", "bob", Source(audio, offset=2.0, channel=1)),
    ]


def test_rows_that_one_file_has_and_another_lacks_are_all_listed(read, write, tmp_path):
    write("wav.scp", "ok a.wav\nmute b.wav\ntwice c.wav\ntwice d.wav\npacked e.ark:12\n")
    write("text", "ok a\nlost b\ntwice c\npacked d\n")
    result = read(tmp_path)
    assert result.ids == ["ok"]
    assert {problem.id: problem.reason for problem in result.rejected} == {
        "lost": "missing_audio",
        "twice": "duplicate_id",
        "packed": "unsupported_audio",
        "mute": "missing_text",
    }


def test_a_command_needs_permission(read, write, tmp_path):
    write("wav.scp", "u touch ran |\n")
    write("text", "u a\n")
    (problem,) = read(tmp_path).rejected
    assert "--allow-commands" in problem.message
    assert "data.allow_commands=true" in problem.message
    assert not (tmp_path / "ran").exists()


def test_an_allowed_command_is_remapped_and_runs_where_its_files_are(read, write, tmp_path):
    write("audio/a.flac")
    write("data/wav.scp", "u /old/flac -dc audio/a.flac |\n")
    (row,) = read(write("data/text", "u a\n"), allow_commands=True, remap="/old=/new").kept
    assert row.source == Source(str(tmp_path), "command", "/new/flac -dc audio/a.flac")


def test_without_text_a_folder_can_only_be_transcribed(read, write, tmp_path):
    write("wav.scp", "u a.wav\n")
    assert read(tmp_path, need_text=False).ids == ["u"]
    with pytest.raises(HarkenError, match="no file named text"):
        read(tmp_path)


def test_kaldi_wins_in_a_folder_of_several_formats(read, write, tmp_path):
    write("wav.scp", "u a.wav\n")
    write("text", "u kaldi\n")
    write("metadata.csv", "file_name,text\na.wav,table\n")
    assert read(tmp_path).texts == ["kaldi"]
