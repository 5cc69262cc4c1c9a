"""Long recordings, for a decoder with word times. The reader of tones is given a decoder's failings."""

from dataclasses import replace

import numpy as np
import pytest
from tones import FRAME, PIECES, reader

from harken.decoding.search import Hypothesis, Span
from harken.inference.recognizer import Recognizer
from harken.inference.seeking import Passage


def speech(num_words):
    """Samples, and each word with its start and end. The only silence is between words."""
    random, levels, words = np.random.default_rng(num_words), [0] * 10, []
    for _ in range(num_words):
        word, start = "".join(random.permutation(list("ABC"))[: random.integers(1, 4)]), len(levels)
        levels += [PIECES.index(letter) + 1 for letter in word for _ in range(5)]
        words.append((word, start / 50, len(levels) / 50))
        levels += [4] * 4 + [0] * random.choice([4, 4, 15])
    return np.repeat(np.float32(levels) / 10, FRAME), words


def decoder(monkeypatch, fault=lambda found, seconds: found):
    monkeypatch.setattr("harken.audio.splitting._MOST_SWING", 0)  # Unlike speech, unbroken tones are steady.
    own = reader(ctc_alone=False)
    model, search = own.model, own.model.search

    def faulty(inputs, *rest):
        found = search(inputs, *rest)
        return [[fault(best, length / 16000)] for (best,), length in zip(found, inputs.lengths, strict=True)]

    recognizer = Recognizer(model, own.tokenizer, own.search.updated(timestamps=True))
    model.search, model.heads = faulty, ("decoder",)
    monkeypatch.setattr(type(model), "has_word_times", True)
    return recognizer


def without(found, start, stop):
    """Leave out the words that start between these seconds."""
    kept, is_kept = [], True
    for before, token, span in zip((3, *found.tokens), found.tokens, found.spans, strict=False):
        if before == 3:
            is_kept = not start <= span.start / 50 < stop
        kept += [(token, span)] if is_kept else []
    return replace(found, tokens=tuple(token for token, _ in kept), spans=tuple(span for _, span in kept))


def stops_early(found, seconds):
    return without(found, 1, 9) if seconds > 5.2 else found


def skips_the_middle(found, seconds):
    return without(found, 0.5, 4.2) if seconds > 5.2 else found


def skips_the_start(found, seconds):
    return without(found, 0, 3.2) if seconds > 5.2 else found


def loops(found, seconds):
    if seconds < 2.5:
        return found
    return replace(found, tokens=(0, 3) * 9, spans=found.spans[:1] * 18, flags=("looping",))


@pytest.mark.parametrize(
    "fault", [lambda found, _: found, stops_early, skips_the_middle, skips_the_start, loops]
)
def test_every_word_comes_once_at_its_time(monkeypatch, fault):
    samples, words = speech(150)
    (result,) = decoder(monkeypatch, fault).transcribe(samples, sample_rate=16000)
    assert result.text.split() == [word for word, *_ in words]
    np.testing.assert_allclose([(w.start, w.end) for w in result.words], [w[1:] for w in words], atol=0.021)
    assert result.flags == ()
    assert result.segments[-1].end == pytest.approx(len(samples) / 16000)


def test_an_unsure_text_for_a_hole_is_taken_for_an_invention(monkeypatch):
    faults = iter([lambda found: without(found, 0, 3.2), lambda found: replace(found, confidence=0.2)])
    recognizer = decoder(monkeypatch, lambda found, _: next(faults, lambda found: found)(found))
    monkeypatch.setattr(
        "harken.inference.seeking.split_at_pauses", lambda rest, _, most: iter([rest[0][:most]])
    )
    samples, words = speech(40)
    (result,) = recognizer.transcribe(samples, sample_rate=16000)
    assert result.segments[0].text == ""
    assert result.words[0].start == next(start for _, start, _ in words if start >= 3.2)


def test_a_word_that_a_window_cuts_is_heard_again_whole(monkeypatch):
    monkeypatch.setattr(
        "harken.inference.seeking.split_at_pauses", lambda rest, _, most: iter([rest[0][:most]])
    )
    samples, words = speech(50)
    assert len(samples) > 3 * 6 * 16000
    (result,) = decoder(monkeypatch).transcribe(samples, sample_rate=16000)
    assert result.text.split() == [word for word, *_ in words]


def test_a_loop_that_no_shorter_window_ends_is_kept_and_flagged(monkeypatch):
    recognizer = decoder(monkeypatch, lambda found, _: replace(found, flags=("looping",)))
    samples, words = speech(50)
    (result,) = recognizer.transcribe(samples, sample_rate=16000)
    assert result.flags == ("looping",)
    assert len(result.words) >= len(words)


def test_the_batch_size_does_not_change_the_result(monkeypatch):
    recognizer, samples = decoder(monkeypatch, stops_early), speech(200)[0]
    alone, together = (recognizer.transcribe(samples, sample_rate=16000, batch_seconds=s) for s in (1, 120))
    assert alone == together


def test_a_passage_of_precomputed_features_is_cut_after_a_word():
    passage = Passage(np.ones((900, 3), np.float32), 100, 400, 0.04, [" a"])
    window = passage.rest[:400]
    passage.take(window, [Hypothesis((0, 0), 0.0, spans=(Span(0, 40, 1.0), Span(45, 90, 1.0)))])
    assert len(passage.rest) == 900 - 4 * 90
