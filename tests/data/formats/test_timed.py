"""Recordings with subtitles, tiers or STM beside them."""

import numpy as np
import pytest
from clips import write_audio
from hypothesis import given
from hypothesis import strategies as st

from harken.data import discovery
from harken.data.audit import audit
from harken.data.formats.timed.cues import Cue, joined
from harken.errors import HarkenError

SRT = """1
00:00:01,000 --> 00:00:02,500
<i>Good day,</i>
{\\an8}Tom &amp; Zoë.

2
00:00:02,600 --> 00:00:04,000
42

3
00:00:04,000 --> 00:00:05,000
♪ [door slams] ♪

4
00:00:05,000 --> 00:00:12,000
ANN: (SIGHS) It is -5 (or so), and 1 < 2.
"""
ROWS = [(1.0, 3.0, None, "Good day, Tom & Zoë. 42"), (5.0, 5.0, "ANN", "It is -5 (or so), and 1 < 2.")]


@pytest.fixture(autouse=True)
def talk(tmp_path):
    return write_audio(tmp_path / "talk.wav", np.zeros(10_000), 1000)


def placed(result):
    return [(row.source.offset, row.source.duration, row.speaker, row.text) for row in result.kept]


def subtitles(*cues, head="WEBVTT\n\n"):
    return head + "".join(f"00:00:{a:06.3f} --> 00:00:{b:06.3f}\n{text}\n\n" for a, b, text in cues)


@pytest.mark.parametrize(
    "content",
    [
        SRT,
        SRT.replace("\n", "\r\n").encode("utf-16"),
        ("\n\n" + SRT.rstrip()).encode("utf-8-sig"),
        SRT.replace(",000", ".000").replace("\n\n", "\n\n\n"),
        SRT.replace("\n\n", "\n"),
    ],
)
def test_srt_gives_the_words_that_are_said_within_the_recording(read, write, tmp_path, content):
    path = write("talk.SRT", content)
    assert placed(read(path)) == placed(read(tmp_path)) == ROWS


def test_a_row_is_named_after_its_recording_and_placed_at_its_first_cue(read, write):
    row = read(write("talk.srt", SRT)).kept[1]
    assert (row.id, row.line, row.fields["recording"]) == ("talk.wav@5.000+5.000", 15, "talk.wav")


def test_vtt_has_voices_and_its_notes_and_identifiers_are_no_words(read, write):
    content = (
        "WEBVTT - a title\n\nKind: captions\n\nSTYLE\n::cue { color: red }\n\nNOTE check this\n\nintro\n"
        "00:01.000 --> 00:02.000 align:start\n<v.loud Ann Lee><c.red>Hi</c> &lt;b&gt;</v>\n\n"
        "00:02.000 --> 00:03.000\n<v Bo><ruby>今日<rt>きょう</rt></ruby>\nは\n\n"
        "00:04.000 --> 00:05.000\n- Yes: you.\n- BO: No.\n"
    )
    expected = [(1, 1, "Ann Lee", "Hi <b>"), (2, 1, "Bo", "今日は"), (4, 1, None, "Yes: you. No.")]
    assert placed(read(write("talk.vtt", content))) == expected


def test_names_before_every_cue_are_speakers(read, write):
    cues = (0, 1, "Ann Lee: So."), (1, 2, "Ann Lee: Note: this."), (2, 3, "Bo: Yes.")
    expected = [(0, 2, "Ann Lee", "So. Note: this."), (2, 1, "Bo", "Yes.")]
    assert placed(read(write("talk.vtt", subtitles(*cues)))) == expected


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["HERE'S THE THING: NO.", "ANN: YES.", "ANN: SO.", "OH."], [None, "ANN", "ANN", None]),
        (["OK: let us go.", "Fine.", "BO (whispering): Now."], [None, None, "BO"]),
        (["[SPEAKER_00]: a", "SPEAKER_01: b", "SPEAKER_01: c"], ["SPEAKER_00", "SPEAKER_01", "SPEAKER_01"]),
        (["Maria de la Cruz: A.", "Bo Chen (she/her): B."], ["Maria de la Cruz", "Bo Chen"]),
    ],
)
def test_labels_are_told_from_spoken_words(read, write, texts, expected):
    path = write("talk.vtt", subtitles(*((at, at + 1, text) for at, text in enumerate(texts))))
    said = [text.partition(": ")[2] if name else text for name, text in zip(expected, texts, strict=True)]
    result = read(path, segment_seconds=0)
    assert ([row.speaker for row in result.kept], result.texts) == (expected, said)


def test_a_line_of_spaces_does_not_end_a_cue(read, write):
    assert read(write("talk.vtt", subtitles((0, 1, " \na"), (2, 3, " ")))).texts == ["a"]


def test_rolling_captions_give_each_word_once_and_a_real_repeat_stays(read, write):
    rolling = [
        (0, 2, " \none<00:00:01.000><c> two</c>"),
        (2, 2.01, "one two\n "),
        (2.01, 4, "one two\nthree"),
    ]
    assert placed(read(write("talk.vtt", subtitles(*rolling)))) == [(0, 4, None, "one two three")]
    assert read(write("talk.vtt", subtitles((0, 1, "No!"), (1, 2, "No!")))).texts == ["No! No!"]


def test_a_cue_that_lingers_ends_where_the_next_starts(read, write):
    path = write("talk.vtt", subtitles((0, 4, "a"), (2, 6, "b")))
    assert placed(read(path, segment_seconds=0)) == [(0, 2, None, "a"), (2, 4, None, "b")]
    path = write("talk.vtt", subtitles((0, 9, "a"), (2, 6, "b")))
    assert placed(read(path)) == [(0, 9, None, "a b")]


def test_cues_beyond_a_recording_that_was_cut_short_are_a_problem(write):
    found = audit(write("talk.vtt", subtitles((7, 9, "a"), (9, 11, "b"), (11, 12, "c"))))
    assert (list(found.corpus.texts()), [problem.line for problem in found.problems]) == (["a"], [6])


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("talk.srt", SRT.replace("00:00:02,600 -->", "00:02,6x -->"), 6),
        ("talk.srt", SRT.encode("cp1252", "ignore"), 4),
        ("talk.vtt", subtitles((0, 1, "a"), (1, 2, "b")).replace("01.000 -->", "01,000 -->"), 6),
        ("talk.vtt", subtitles((0, 1, "a"), (1, 2, "b")).replace("01.000 -->", "01.000 –>"), 6),
        ("talk.vtt", subtitles((0, 1, "a\n\nb")), 6),
    ],
)
def test_a_malformed_file_is_named_with_its_line_and_stops_no_other(
    read, write, tmp_path, name, content, line
):
    with pytest.raises(HarkenError, match=f"{name}:{line}: "):
        read(write(name, content))
    write("other.wav"), write("other.srt", SRT)
    result = read(tmp_path)
    assert (len(result.kept), result.faults) == (2, [(line, "unreadable_text")])


def test_subtitles_in_several_languages_need_a_choice(read, write, tmp_path):
    write("talk.en.srt", SRT), write("talk.de.vtt", subtitles((0, 1, "Tag")))
    with pytest.raises(HarkenError, match=r"(?s)--tier NAME.*de: talk.de.vtt.*en: talk.en.srt"):
        read(tmp_path)
    assert [(row.text, row.language) for row in read(tmp_path, tier="de").kept] == [("Tag", "de")]
    assert "only de, en" in read(tmp_path, tier="fr").rejected[0].message


def test_a_pattern_is_read_as_a_folder_is(read, write, tmp_path):
    for day in "ab":
        (
            write(f"{day}/t.wav"),
            write(f"{day}/t.en.srt", SRT),
            write(f"{day}/t.de.srt", SRT.replace("42", "43")),
        )
    write("a/empty.wav"), write("a/empty.srt")
    result = read(tmp_path / "*/*.srt", tier="en", where="overlap != true")
    assert [row.fields["recording"] for row in result.kept] == ["a/t.wav"] * 2 + ["b/t.wav"] * 2
    assert (result.texts[0], result.faults) == (ROWS[0][-1], [(1, "unreadable_text")])


def test_a_text_does_not_take_the_recording_of_another(read, write, tmp_path):
    write("a/talk.srt", SRT.replace("42", "43")), write("talk.srt", SRT)
    result = read(tmp_path)
    assert placed(result) == ROWS
    assert "has no recording" in result.rejected[0].message
    (tmp_path / "talk.srt").rename(write("b/talk.srt"))
    assert "have one recording" in read(tmp_path).rejected[0].message


@pytest.mark.parametrize("name", ["p", "p/*/*.stm", "p/*/*.srt"])
def test_each_text_takes_the_nearest_recording_whatever_their_name_suggests(read, write, tmp_path, name):
    for folder, stem in (("a", "the_test"), ("b", "the_test"), ("b", "train_travel")):
        write(f"p/{folder}/audio/{stem}.wav")
        write(f"p/{folder}/{stem}.stm", f"{stem} 1 ann 0 1 {folder}")
        write(f"p/{folder}/{stem}.srt", f"1\n00:00:00,000 --> 00:00:01,000\n{folder}\n")
    rows = read(tmp_path / name).kept
    assert [(row.text, row.fields["recording"][0]) for row in rows] == [("a", "a"), ("b", "b"), ("b", "b")]


def test_what_a_downloader_says_of_a_recording_is_no_manifest(read, write, tmp_path):
    write("dogs/Dog training.wav"), write("dogs/Dog training.srt", SRT)
    write("dogs/Dog training.info.json", '{"title": "Dog training"}')
    assert read(tmp_path / "dogs").texts == [row[-1] for row in ROWS]


def test_text_is_found_in_another_folder_and_what_has_no_partner_is_a_problem(read, write, tmp_path):
    write("subs/talk.srt", SRT), write("subs/lost.srt", SRT), write("mute.wav")
    result = read(tmp_path)
    assert placed(result) == ROWS
    assert [problem.reason for problem in result.rejected] == ["unreadable_text", "missing_text"]


def test_a_plain_transcript_wins_and_transcribe_takes_the_recording_whole(read, write, tmp_path):
    write("talk.srt", SRT)
    assert not discovery.is_corpus(tmp_path)
    write("talk.txt", "all of it")
    assert read(tmp_path).texts == ["all of it"]
    assert "*.srt" in read(tmp_path).notes
    assert placed(read(tmp_path / "*.srt")) == ROWS


def test_folders_of_subtitles_are_splits(write, tmp_path):
    for name in ("train/a.wav", "train/a.srt", "test/b.wav", "test/b.srt"):
        write(name, SRT)
    assert list(discovery.splits(tmp_path)) == ["train", "test"]


@pytest.mark.parametrize("folder", ["", "stm/"])
def test_stm_files_of_several_splits_are_not_mixed(read, write, tmp_path, folder):
    write(f"{folder}train.stm", "talk 1 ann 0 1 a"), write(f"{folder}test.stm", "talk 1 ann 1 2 b")
    with pytest.raises(HarkenError, match="several splits"):
        read(tmp_path)
    assert read(tmp_path / folder / "test.stm").texts == ["b"]


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
def test_textgrid_tiers_are_chosen_and_name_their_speakers(read, tmp_path, form):
    praat = pytest.importorskip("praatio.textgrid", reason="The tiers extra is not installed")
    grid = praat.Textgrid()
    grid.addTier(praat.IntervalTier("ann - words", [(1, 1.5, 'say "a"'), (1.6, 3, "é <laugh>")], 0, 10))
    grid.addTier(praat.IntervalTier("bo - words", [(2.5, 4, "no"), (8, 9, "yes")], 0, 10))
    grid.addTier(praat.IntervalTier("ann - phones", [(1, 1.5, "s")], 0, 10))
    grid.addTier(praat.PointTier("tones", [(1, "H")], 0, 10))
    grid.save(str(tmp_path / "talk.TextGrid"), form, includeBlankSpaces=True)
    with pytest.raises(HarkenError, match=r"(?s)several tiers.*ann - phones: 's'"):
        read(tmp_path)
    result = read(tmp_path, tier="*words")
    assert placed(result) == [(1, 2, "ann", 'say "a" é'), (2.5, 1.5, "bo", "no"), (8, 1, "bo", "yes")]
    assert read(tmp_path, tier="*words", where="overlap != true").texts == ["yes"]
    with pytest.raises(HarkenError, match="none of the tiers"):
        read(tmp_path / "talk.TextGrid", tier="word")


def test_elan_gives_participants_dependent_tiers_and_its_linked_recording(read, tmp_path):
    eaf = pytest.importorskip("pympi", reason="The tiers extra is not installed").Eaf()
    eaf.add_linked_file("file:///C:/field%20work/talk.wav", mimetype="audio/x-wav", time_origin=500)
    eaf.add_linked_file("file:///C:/field%20work/talk.mp4", mimetype="video/mp4", time_origin=3000)
    eaf.add_linguistic_type("text", "Symbolic_Association", timealignable=False)
    eaf.add_tier("ref@A")
    eaf.add_tier("tx@A", "text", parent="ref@A", part="Ann")
    for start, text in ((4000, "ŋa"), (1000, "ba")):
        eaf.add_annotation("ref@A", start, start + 1000, f"r{start}")
        eaf.add_ref_annotation("tx@A", "ref@A", start + 500, text)
    eaf.to_file(tmp_path / "session 1.eaf")
    assert placed(read(tmp_path, tier="tx@*")) == [(1.5, 1, "Ann", "ba"), (4.5, 1, "Ann", "ŋa")]
    assert {row.speaker for row in read(tmp_path, tier="ref@A").kept} == {"A"}


def test_stm_keeps_its_segments_and_channels(read, write, tmp_path):
    write_audio(tmp_path / "corpus/sph/call.sph", np.zeros((80_000, 2)), 8000)
    lines = [
        ';; CATEGORY "0" "" ""',
        "call A ann 0.5 2 <o,f0,female> { okay / ok } the(2) {NOISE} (%hesitation) (re-) end",
        "call B bo 1 2.5 yes",
        "call B bo 2.5 3 no",
        "call A ann 3 4 <o> IGNORE_TIME_SEGMENT_IN_SCORING",
        "call A ann x 4 bad",
        "gone 1 cy 0 1 hm",
    ]
    path = write("corpus/stm/all.stm", "\n".join(lines))
    for result in (read(path), read(tmp_path / "corpus")):
        assert placed(result) == [
            (0.5, 1.5, "ann", "okay the re- end"),
            (1, 1.5, "bo", "yes"),
            (2.5, 0.5, "bo", "no"),
        ]
        assert [row.source.channel for row in result.kept] == [0, 1, 1]
        assert result.kept[0].fields["labels"] == ["o", "f0", "female"]
        assert result.faults == [(6, "bad_number"), (7, "missing_audio")]
    assert read(path, where="speaker != cy").faults == [(6, "bad_number")]


spans = st.tuples(
    st.sampled_from([0, 0.2, 2]), st.floats(0.1, 9), st.sampled_from(["a", "b.", ""]), st.sampled_from("xy")
)


@given(st.lists(spans, max_size=30), st.sampled_from([0, 5, 20]))
def test_joining_keeps_every_word_and_crosses_no_speaker_pause_or_limit(spans, limit):
    cues, now = [], 0.0
    for line, (gap, seconds, text, speaker) in enumerate(spans):
        cues.append(Cue(now + gap, now := now + gap + seconds, text, line, speaker))
    runs = list(joined(cues, limit))
    assert [cue for run in runs for cue in run] == [cue for cue in cues if cue.text]
    for run in (run for run in runs if len(run) > 1):
        assert run[-1].end - run[0].start <= limit
        assert len({cue.speaker for cue in run}) == 1
        assert run[-1].line - run[0].line == len(run) - 1
        assert all(spans[cue.line][0] < 2 for cue in run[1:])
