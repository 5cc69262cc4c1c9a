import pytest
from hypothesis import given
from hypothesis import strategies as st

from harken.errors import HarkenError
from harken.scoring import Transcript, read_transcripts, write_transcripts

GOOD = '{"id": "007", "reference": "null\u2028é", "hypothesis": ""}'


@given(rows=st.lists(st.tuples(st.text(), st.text(), st.sampled_from([None, "ann"])), min_size=1))
def test_what_is_written_is_read(rows, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "hypotheses.jsonl"
    transcripts = [Transcript(f"{index:03}", *row) for index, row in enumerate(rows)]
    write_transcripts(path, iter(transcripts))
    assert read_transcripts(path) == transcripts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(encoding, tmp_path):
    other = '{"id": 8, "speaker": 19, "reference": "a", "hypothesis": "b", "extra": []}'
    (tmp_path / "h").write_bytes(f"{GOOD}\r\n\r\n{other}".encode(encoding))
    assert read_transcripts(tmp_path / "h") == [
        Transcript("007", "null\u2028é", ""),
        Transcript("8", "a", "b", "19"),
    ]


def test_rows_without_ids_are_named_by_position(tmp_path):
    (tmp_path / "h").write_text('{"reference": "a", "hypothesis": "b"}\n\n' * 2)
    assert [transcript.id for transcript in read_transcripts(tmp_path / "h")] == ["row 1", "row 2"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GOOD, "'007' is also on line 1"),
        ('{"id": "b", "reference": 7, "hypothesis": ""}', "'reference' is the number 7"),
        ('{"id": "b", "reference": "a", "hypothesis": null}', "'hypothesis' is null"),
        ('{"id": [], "reference": "a", "hypothesis": ""}', "'id' is the list"),
        ('{"id": "b", "reference": "a", "text": "a"}', "no 'hypothesis'"),
        ('{"id": "b", "refer', "not valid JSON"),
        ("[1]", "must be an object"),
    ],
)
def test_a_bad_row_is_named_with_its_line(line, message, tmp_path):
    (tmp_path / "h.jsonl").write_text(f"{GOOD}\n\n{line}\n", "utf-8")
    with pytest.raises(HarkenError, match=rf"h\.jsonl:3: .*{message}"):
        read_transcripts(tmp_path / "h.jsonl")


def test_a_file_of_faults_gets_a_short_message(tmp_path):
    (tmp_path / "h").write_text("{}\n" * 1000)
    with pytest.raises(HarkenError, match="more faults") as caught:
        read_transcripts(tmp_path / "h")
    assert len(str(caught.value).splitlines()) == 6
