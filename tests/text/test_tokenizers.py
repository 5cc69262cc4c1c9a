import json
import pickle
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harken.errors import HarkenError
from harken.text.tokenizers import PretrainedTokenizer, TokenizerSpec, load_tokenizer, train_subwords

KINDS = ["character", "bpe", "unigram"]
COMMANDS = ["turn left", "turn right", "don't turn", "b52 left", "hello right"] * 20
AWKWARD = [
    "می\u200cخواهم",
    "น\u0e33 \u0587 cafe\u0301 caf\u00e9 \ufb01 Ａ",
    "<unk> <s> </s> <pad> <0x41>",
    "a\u2581b \u2581 \u2585 \u2047 \ufffd \ufeff",
    "nul\0 bell\a \U0001f600",
    "",
    "x" * 70_000 + "q",
    "many words " * 2_000 + "z",
]

every_kind = pytest.mark.parametrize("kind", KINDS)


def train(kind, texts, vocab_size=None):
    return TokenizerSpec(kind=kind, vocab_size=vocab_size).train(iter(texts))


@every_kind
def test_awkward_training_text_survives(kind):
    tokenizer = train(kind, AWKWARD)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in AWKWARD] == AWKWARD


@every_kind
@given(texts=st.lists(st.text(), max_size=5), spare=st.integers(0, 40))
def test_any_training_text_survives_within_the_size(kind, texts, spare):
    texts = [" ".join(text.split()) for text in [*texts, "a"]]
    size = len(set(" ".join(texts)) | {" "}) + spare
    tokenizer = train(kind, texts, size)
    assert tokenizer.vocab_size == len(set(tokenizer.pieces)) <= size
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts


@every_kind
def test_any_ids_decode_to_clean_text(kind):
    tokenizer = train(kind, COMMANDS)
    rng = random.Random(0)
    for _ in range(200):
        text = tokenizer.decode(rng.choices(range(tokenizer.vocab_size), k=rng.randrange(8)))
        assert text == " ".join(text.split())
        assert set(text) <= set("".join(COMMANDS))


@every_kind
def test_an_id_outside_the_vocabulary_is_refused(kind):
    tokenizer = train(kind, COMMANDS)
    for index in (-1, tokenizer.vocab_size):
        with pytest.raises(ValueError, match="outside a vocabulary"):
            tokenizer.decode([index])


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_generous_size_gives_whole_words(kind):
    tokenizer = train(kind, COMMANDS, 1000)
    pieces = [tokenizer.pieces[index] for index in tokenizer.encode("don't turn b52 hello")]
    assert pieces == [" don't", " turn", " b52", " hello"]


def test_the_commonest_words_become_pieces_first():
    assert " xy" in train("bpe", ["xy"] * 50 + ["ab", "abc", "abd"], 9).pieces


@every_kind
def test_rare_characters_are_covered_when_their_words_are_forgotten(kind, monkeypatch):
    monkeypatch.setattr("harken.text.tokenizers._MOST_WORDS", 5)
    rare = [f"a{chr(0x4E00 + index)}" for index in range(50)]
    tokenizer = train(kind, COMMANDS + rare)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in rare] == rare


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_one_character_in_a_billion_is_covered(kind):
    tokenizer = train_subwords(kind, {"common": 200_000_000, "é": 1}, 20)
    assert tokenizer.decode(tokenizer.encode("é")) == "é"


@every_kind
def test_training_is_silent_and_repeatable(kind, capfd):
    assert train(kind, COMMANDS, 25).pieces == train(kind, COMMANDS[::-1], 25).pieces
    assert capfd.readouterr() == ("", "")


@every_kind
def test_uncovered_characters_are_listed(kind):
    with pytest.raises(HarkenError, match=r"'é' .*U\+200C ZERO WIDTH NON-JOINER"):
        train(kind, COMMANDS).encode("hé\u200cllo")


@every_kind
@pytest.mark.parametrize(
    ("texts", "message"),
    [(["abc d"], "at least 5"), (["", " "], "empty"), ([], "empty"), (["\ud83d"], r"U\+D83D")],
)
def test_impossible_training_is_explained(kind, texts, message):
    with pytest.raises(HarkenError, match=message):
        train(kind, texts, 4)


@every_kind
def test_it_reloads_and_travels_to_loader_processes(kind, tmp_path):
    tokenizer = train(kind, AWKWARD[:5])
    tokenizer.save(tmp_path / "new")
    for copy in load_tokenizer(tmp_path / "new"), pickle.loads(pickle.dumps(tokenizer)):
        assert copy.pieces == tokenizer.pieces
        assert copy.encode(" ".join(AWKWARD[:5])) == tokenizer.encode(" ".join(AWKWARD[:5]))


@pytest.mark.parametrize("name", ["vocabulary.json", "sentencepiece.model"])
@pytest.mark.parametrize("kept", [None, 0, 0.1, 0.5, 0.9])
def test_a_missing_or_cut_file_is_named(name, kept, tmp_path, capfd):
    train("bpe", COMMANDS).save(tmp_path)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if kept is not None:
        (tmp_path / name).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(HarkenError, match=name):
        load_tokenizer(tmp_path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("kind", "pieces"),
    [
        ("character", ["a", "a"]),
        ("character", [[]]),
        ("character", "ab"),
        ("word", ["a"]),
        ("subword", ["a"]),
    ],
)
def test_a_wrong_vocabulary_is_refused(kind, pieces, tmp_path):
    train("bpe", COMMANDS).save(tmp_path)
    (tmp_path / "vocabulary.json").write_text(json.dumps({"kind": kind, "pieces": pieces}))
    with pytest.raises(HarkenError, match=r"vocabulary\.json"):
        load_tokenizer(tmp_path)


def test_a_pretrained_piece_keeps_the_space_that_its_tokenizer_drops_at_the_start_of_a_text():
    import tokenizers

    inner = tokenizers.Tokenizer(tokenizers.models.Unigram([("▁a", 0.0), ("▁on", 0.0), ("e", 0.0)], unk_id=2))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace()
    assert PretrainedTokenizer(inner.to_str()).pieces == [" a", " on", "e"]
