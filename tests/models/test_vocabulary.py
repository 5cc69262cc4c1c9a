"""A pretrained vocabulary is kept, extended or replaced."""

import pickle

import pytest
import torch
from small import small_encoder

from harken.errors import HarkenError
from harken.models.vocabulary import choose_vocabulary
from harken.nn.weights import copy_rows, origin
from harken.pretrained import PretrainedEncoderSpec
from harken.text.tokenizers import TokenizerSpec, load_tokenizer

PIECES = [" t", "he", " the", "at", " c", " cat", *" acehst"]


def choose(texts, choice="auto", kind="pretrained", pieces=PIECES, encoder=None):
    return choose_vocabulary(TokenizerSpec(kind=kind), texts, encoder or small_encoder().spec, pieces, choice)


def split(tokenizer, text):
    return [tokenizer.pieces[token] for token in tokenizer.encode(text)]


def test_pieces_that_cover_the_text_are_kept_in_its_case():
    assert split(choose(["cats"], "keep"), "the cats") == [" the", " cat", "s"]
    assert split(choose(["CATS"], "keep"), "THE CATS") == [" THE", " CAT", "S"]


@pytest.mark.parametrize(
    ("text", "capitals", "warned"),
    [("CAT", "CAT", True), ("Cat", "CAT", False), ("CAT", "", False), ("今天天气好 CAT", "CAT", False)],
)
def test_text_in_capitals_is_a_warning_for_a_model_that_writes_both_cases(text, capitals, warned, caplog):
    choose([text], pieces=[*PIECES, *capitals])
    assert ("data.normalizer=default" in caplog.text) == warned


@pytest.mark.parametrize(
    "text", ["The cat, the hat!", "дом дом the", "café\u200c ไม้ \u0587 \u2581", "今天 好"]
)
def test_an_extension_writes_any_text_and_splits_known_words_as_before(text, tmp_path):
    tokenizer = choose([text] * 3)
    tokenizer.save(tmp_path)
    for each in (tokenizer, load_tokenizer(tmp_path), pickle.loads(pickle.dumps(tokenizer))):
        assert each.pieces[: len(PIECES)] == PIECES
        assert each.decode(each.encode(text)) == text
        assert split(each, "the cats") == [" the", " cat", "s"]


def test_a_new_script_gets_word_pieces_since_frames_are_too_few_for_its_letters():
    assert split(choose(["дом"] * 3), "дом") == [" дом"]


def test_keep_lists_what_is_missing():
    with pytest.raises(HarkenError, match=r"lacks 'é' .* model\.head=extend"):
        choose(["thé"], "keep")
    with pytest.raises(HarkenError, match=r"head=extend needs .* tokenizer=pretrained"):
        choose(["the"], "extend", kind="bpe")


@pytest.mark.parametrize(("choice", "kind"), [("new", "pretrained"), ("auto", "bpe")])
def test_a_replacement_has_the_pieces_of_the_text_alone(choice, kind):
    assert choose(["see see"], choice, kind).pieces == TokenizerSpec(kind="bpe").train(["see see"]).pieces


def test_characters_are_given_when_asked_for_and_otherwise_only_where_they_fit(hub):
    assert choose(["see"], kind="character").pieces == choose(["see"], pieces=None).pieces == [*" es"]
    parakeet = PretrainedEncoderSpec(source=hub("parakeet-tdt"))
    assert split(choose(["see"], pieces=None, encoder=parakeet), "see") == [" see"]


@pytest.mark.parametrize(("num_added", "expected"), [(2, "copied"), (3, "new")])
def test_added_rows_start_as_the_mean_and_a_few_leave_the_layer_loaded(num_added, expected):
    pieces, target = list(map(str, range(200 + num_added))), torch.zeros(201 + num_added)
    copy_rows(target, pieces, torch.arange(201.0), pieces[:200], fill=True)
    assert target[199:].tolist() == [199, *[99.5] * num_added, 200]
    assert origin(target) == expected


def test_a_head_of_characters_is_extended_only_on_request():
    assert choose(["thé"], "extend", pieces=[*" THE"]).pieces == [*" theé"]
    assert choose(["thé"], pieces=[*" THE"]).pieces == [*" hté"]
