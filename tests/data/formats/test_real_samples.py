"""Files that other toolkits wrote. The expected values are read off the files themselves."""

import pytest

from harken.audio.reading import read_clip
from harken.errors import HarkenError

LHOTSE = "formats/lhotse/test/fixtures"
WENET = "formats/wenet/test/resources/dataset"


@pytest.mark.parametrize(
    ("name", "count", "first_text"),
    [
        ("LibriSpeech/test-clean-sample", 160, ""),
        ("formats/commonvoice/en", 15, 'Irene Dunne requested him for her leading man in "Magnificent'),
        ("formats/commonvoice/ja", 15, "その荷物は"),
        ("formats/commonvoice/ta", 15, 'என்னிடத்தில் உன்தந்தை "என்'),
        ("formats/commonvoice/tr", 15, 'Popov "Neden?" diye soruyor.'),
        ("formats/hf_audiofolder", 14, "STUFF IT INTO YOU"),
        ("formats/hf_parquet", 14, "STUFF IT INTO YOU"),
        ("formats/ljspeech", 8, "Printing, in the only sense"),
        ("formats/nemo", 130, "rubout g m e f"),
        ("formats/sphere", 4, "rubout g m e f"),
        (f"{LHOTSE}/ami/cuts.json", 2, "I'M ABIGAIL CLAFLIN"),
        (f"{LHOTSE}/libri/cuts.json", 1, "EXAMPLE OF TEXT"),
        (f"{LHOTSE}/ljspeech", 2, "IN EIGHTEEN THIRTEEN"),
        (WENET, 2, "广州市"),
        (f"{WENET}/data.list", 2, "广州市"),
        (f"{WENET}/data.shards.list", 2, "广州市"),
    ],
)
def test_a_sample_gives_its_rows_and_their_audio(read, corpora, name, count, first_text):
    result = read(corpora / name, remap=f"/datasets={corpora}")
    assert (len(set(result.ids)), result.faults) == (count, [])
    assert result.texts[0].startswith(first_text)
    source = result.kept[-1].source
    samples, rate = read_clip(source)
    assert len(samples) / rate == pytest.approx(source.duration or len(samples) / rate, abs=0.01)


def test_kaldi_and_lhotse_agree_on_a_corpus_of_commands(read, corpora):
    def summary(name):
        assert {problem.reason for problem in read(corpora / name).rejected} == {"command_not_allowed"}
        rows = read(corpora / name, allow_commands=True).kept
        return [
            (row.id, row.text, row.speaker, row.source.member, round(row.source.duration, 2)) for row in rows
        ]

    kaldi = summary("formats/kaldi_pipes")
    assert len(kaldi) == 38
    assert kaldi == summary(f"{LHOTSE}/mini_librispeech")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("formats/arpa/an4.arpa", "no known corpus format"),
        (f"{LHOTSE}/ami/ES2011a_sups.jsonl.gz", "supervisions, which have no audio"),
        (f"{LHOTSE}/libri/audio.json", "recordings, which have no transcripts"),
        ("an4", "several splits"),
    ],
)
def test_a_sample_that_is_no_corpus_is_refused_with_its_cause(read, corpora, name, cause):
    with pytest.raises(HarkenError, match=cause):
        read(corpora / name)


@pytest.mark.parametrize(
    ("name", "reason"), [("no_feats", "missing_text"), ("no_recording", "missing_audio")]
)
def test_a_cut_without_text_or_audio_says_which(read, corpora, name, reason):
    assert read(corpora / LHOTSE / f"libri/cuts_{name}.json").faults == [(2, reason)]
