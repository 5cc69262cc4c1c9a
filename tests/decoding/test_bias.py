"""N-gram models and hot words."""

import gzip
import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harken.decoding.bias import Bias
from harken.decoding.ctc import ctc_search
from harken.decoding.search import Search
from harken.errors import HarkenError
from harken.sequences import Padded
from harken.text.ngrams import NgramModel, arpa_lines

SENTENCES = [line.split() for line in ["a b", "ab a", "a b ab", "b b a", "a b"]]


@pytest.fixture(scope="module")
def write_arpa(tmp_path_factory):
    pytest.importorskip("flashlight.lib.text.decoder.kenlm", reason="The lm extra is not installed")

    def write(lines):
        path = tmp_path_factory.mktemp("lm") / "model.arpa"
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return path

    return write


def sentence_score(model, words):
    state, total = model.start(), 0.0
    for word in words:
        state, score, known = model.score(state, word)
        total += score if known else max(score, math.log(1e-6)) + len(word) * math.log(1 / 30)
    return total + model.finish(state)


def texts_of(found, pieces):
    return ["".join(pieces[token] for token in hypothesis.tokens) for hypothesis in found]


def heard(pieces, *frames):
    """Each frame is a map of pieces to probabilities, and is followed by a blank."""
    rows = [
        [frame.get(piece, 1e-6) for piece in [*pieces, "_"]]
        for spoken in frames
        for frame in (spoken, {"_": 1})
    ]
    return Padded.from_rows([torch.tensor(rows).log()])


@given(
    st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=6), min_size=1, max_size=40),
    st.integers(2, 4),
)
def test_kenlm_finds_that_every_context_sums_to_one(write_arpa, sentences, order):
    model = NgramModel(write_arpa(arpa_lines(sentences, order)))
    state = model.start()
    for word in [*sentences[0], "unseen", "a"]:
        options = [model.score(state, option)[1] for option in [*model.unigrams, "unseen"]]
        assert np.exp([*options, model.finish(state)]).sum() == pytest.approx(1, abs=1e-4)
        state = model.score(state, word)[0]


@pytest.mark.parametrize("pieces", [["a", "b", " "], [" a", "b", " b"]], ids=["characters", "subwords"])
@pytest.mark.parametrize("seed", range(3))
def test_a_wide_beam_equals_exhaustive_search_with_the_lm_and_hot_words(write_arpa, pieces, seed):
    path = write_arpa(arpa_lines(SENTENCES, 3))
    log_probs, model = (
        torch.randn(5, 4, generator=torch.Generator().manual_seed(seed)).log_softmax(-1),
        NgramModel(path),
    )
    acoustic = defaultdict(float)
    for labels in itertools.product(range(4), repeat=5):
        tokens = tuple(label for label, _ in itertools.groupby(labels) if label != 3)
        acoustic[tokens] += math.exp(log_probs[range(5), labels].sum())
    totals = {}
    for tokens, probability in acoustic.items():
        words = "".join(pieces[token] for token in tokens).split()
        hot = 0.4 * len("b a") * list(itertools.pairwise(words)).count(("b", "a"))
        totals[tokens] = math.log(probability) + 0.7 * sentence_score(model, words) + 1.5 * len(words) + hot
    search = Search(
        beam=500, nbest=3, lm=path, lm_weight=0.7, word_bonus=1.5, hotwords=["B a"], hotword_weight=0.4
    )
    (found,) = ctc_search(Padded.from_rows([log_probs]), search, pieces)
    best = sorted(totals, key=totals.get, reverse=True)[:3]
    assert [hypothesis.tokens for hypothesis in found] == best
    assert [hypothesis.score for hypothesis in found] == pytest.approx(
        [totals[text] for text in best], abs=1e-3
    )


def test_a_hot_word_wins_a_close_call_and_half_of_one_earns_nothing():
    pieces, search = list("ACKT "), Search(beam=4, hotwords=["kat"])
    close = {"C": 0.8, "K": 0.2}
    assert texts_of(ctc_search(heard(pieces, close, {"A": 1}, {"T": 1}), search, pieces)[0], pieces) == [
        "KAT"
    ]
    assert texts_of(ctc_search(heard(pieces, close, {"A": 1}), search, pieces)[0], pieces) == ["CA"]
    with pytest.raises(HarkenError, match="cannot write 'é'"):
        ctc_search(heard(pieces, close), Search(hotwords=["kéa"]), pieces)


def guess_and_score(text, **options):
    bias = Bias(Search(**options), pieces := sorted(set(text)))
    *_, state = itertools.accumulate(map(pieces.index, text), bias.extend, initial=bias.start())
    return bias.guess(state), bias.final(state)


@pytest.mark.parametrize("text", ["Anna Kat.", "Anna, Kat,", "\u00bfAnna Kat?", "Anna-Kat"])
def test_a_mark_never_takes_a_hot_words_bonus_from_the_beam(text):
    assert guess_and_score(text, hotwords=["anna kat"]) == (8, 8)


@pytest.mark.parametrize(("text", "plain"), [("A-b", "a b"), ("Zed,", "zed"), ("a-ab ?", "a ab ")])
def test_marks_cost_nothing_under_an_n_gram_model_that_has_none(write_arpa, text, plain):
    path = write_arpa(arpa_lines(SENTENCES, 3))
    assert guess_and_score(text, lm=path) == guess_and_score(plain, lm=path)


def test_a_hyphenated_word_that_the_n_gram_model_knows_stays_one(write_arpa):
    path = write_arpa(arpa_lines([*SENTENCES, ["a-b"]], 3))
    _, score = guess_and_score("a-b", lm=path, lm_weight=1, word_bonus=0)
    assert score == pytest.approx(sentence_score(NgramModel(path), ["a-b"]))


def test_without_spaces_each_character_is_a_word(write_arpa):
    pieces, path = list("天气汽"), write_arpa(arpa_lines([["天", "气"]] * 5 + [["汽"]], 2))
    log_probs = heard(pieces, {"天": 1}, {"汽": 0.6, "气": 0.4})
    assert texts_of(ctc_search(log_probs, Search(beam=4, lm=path), pieces)[0], pieces) == ["天气"]


def test_a_packed_upper_case_unigram_model_with_a_preamble_and_spaces_is_read(write_arpa):
    text = "Made by hand.\r\n\\data\\\nngram 1=3\n\\1-grams:\n-99 <s>\n-0.5 </s>\n-0.25  YES\n\\end\\\n"
    path = write_arpa([])
    path.write_bytes(gzip.compress(text.encode()))
    model = NgramModel(path)
    assert model.score(model.start(), "yes,")[1:] == (pytest.approx(-0.25 * math.log(10)), True)


def test_a_real_arpa_file_is_read(write_arpa, corpora):
    (path,) = (corpora / "formats/arpa").iterdir()
    assert "RUBOUT" in NgramModel(path).unigrams


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["just text"], "has no"),
        (["\\data\\", "ngram 1=1", "\\1-grams:", "word"], "model.arpa:4"),
        (list(arpa_lines(SENTENCES, 3))[:-4], "not a valid ARPA model"),
    ],
)
def test_a_broken_model_is_refused(write_arpa, lines, message):
    with pytest.raises(HarkenError, match=message):
        NgramModel(write_arpa(lines))
