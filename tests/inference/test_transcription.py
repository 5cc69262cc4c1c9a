"""Words from a hypothesis's tokens."""

import harken
from harken.decoding.search import Hypothesis, Span
from harken.inference.captions import cues, split_at_gaps
from harken.inference.transcription import Chunk, Word, assemble
from harken.text.tokenizers import CharacterTokenizer


def test_a_mark_that_is_written_long_after_its_word_does_not_stretch_it():
    frames = {"¿": 0, "a": 10, "b": 11, "?": 70, " ": 71, "5": 80, "%": 85}
    tokenizer, text = CharacterTokenizer(frames), "¿ab? 5% ?"
    starts = [*frames.values(), 86, 90]
    spans = tuple(Span(start, start + 1, 0.5 if start == 70 else 0.9) for start in starts)
    found = Hypothesis(tuple(tokenizer.encode(text)), 0.0, spans=spans)
    assert assemble([Chunk(10.0, [found])], tokenizer, 0.1, 1).words == (
        Word("¿ab?", 1.0, 1.2, 0.5),
        Word("5%", 8.0, 8.6, 0.9),
        Word("?", 9.0, 9.1, 0.9),
    )


def test_a_character_that_takes_several_tokens_is_one_word_with_all_their_frames(hub):
    tokenizer, text = harken.load(hub("whisper")).tokenizer, "on 你好 déjà"
    tokens = tuple(tokenizer.encode(text))
    found = Hypothesis(tokens, 0.0, spans=tuple(Span(n, n + 1, 0.9) for n in range(len(tokens))))
    words = assemble([Chunk(60.0, [found])], tokenizer, 1, 1).words
    assert [word.word for word in words] == ["on", "你", "好", "déjà"]
    assert [word.end - word.start for word in words[1:3]] == [3, 3]


def test_too_long_a_cue_is_cut_where_a_sentence_ends():
    texts = ["one", "two", "three", "four.", "five,", "six", "seven", "eight"]
    words = [Word(text, n, n + 0.9, 1.0) for n, text in enumerate(texts)]
    assert split_at_gaps(words, 6, 84, 1) == [slice(0, 4), slice(4, 8)]


def test_a_cue_does_not_linger_beyond_six_seconds():
    found = Hypothesis((0, 1, 0), 0.0, spans=(Span(0, 30, 1.0), Span(30, 31, 1.0), Span(31, 59, 1.0)))
    result = assemble([Chunk(10.0, [found])], CharacterTokenizer("a "), 0.1, 1)
    assert [(cue.start, cue.end) for cue in cues(result)] == [(0, 6)]
