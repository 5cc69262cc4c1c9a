"""Whisper's word times."""

from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
import transformers as hf
from small import babble

import harken
from harken.models.whisper_times import _edges, alignment_heads, attend, token_frames


@pytest.mark.parametrize("seed", range(10))
def test_the_path_is_the_best_of_all_that_keep_the_order(seed):
    scores = np.random.default_rng(seed).random((1 + seed % 4, 8))
    paths = [(0, *inner, 8) for inner in combinations(range(1, 8), len(scores) - 1)]
    best = max(paths, key=lambda path: sum(scores[n, a:b].sum() for n, (a, b) in enumerate(pairwise(path))))
    assert tuple(_edges(scores)) == best


def test_a_token_keeps_its_sound_and_not_the_pause_beside_it():
    spoken = [(50, 65), (65, 90), (200, 220)]
    samples, attention = np.zeros((300, 320), np.float32), np.full((4, 300), 1e-4)
    for row, (start, stop) in enumerate([*spoken, (222, 230)]):
        attention[row, start + 2 : stop + 2] = 1
    for start, stop in spoken:
        samples[start:stop, ::2] = 0.1
    assert token_frames(attention, samples.flatten(), 320) == spoken
    attention[0, 3] = 2  # The first token looks most at the clip's start.
    assert token_frames(attention, samples.flatten(), 320) == spoken


@torch.no_grad()
def test_the_attention_is_that_of_transformers(hub):
    network = hf.WhisperForConditionalGeneration.from_pretrained(hub("whisper"), attn_implementation="eager")
    tokens, frames, heads = torch.tensor([5, 9, 7]), torch.randn(40, 16), [(0, 1), (1, 0), (1, 1)]
    output = network.model.decoder(tokens[None], encoder_hidden_states=frames[None], output_attentions=True)
    expected = torch.stack([output.cross_attentions[layer][0, head] for layer, head in heads]).mean(0)
    decoder = harken.load(hub("whisper")).model.decoder
    torch.testing.assert_close(attend(decoder, heads, tokens, frames, 40)[1], expected)
    of_a_deeper_model = hf.GenerationConfig(alignment_heads=[[1, 0], [7, 1]])
    assert alignment_heads(of_a_deeper_model, decoder) == [(1, 0), (1, 1)]


def test_times_change_no_text_and_count_from_before_a_leading_silence(hub):
    recognizer, hiss = (
        harken.load(hub("whisper"), language="en"),
        np.random.default_rng(0).normal(0, 1e-4, 64000),
    )
    clips = [np.r_[hiss, babble(2)], babble(1)[:2400]]
    timed = recognizer.transcribe(clips, sample_rate=16000, timestamps=True)
    for found, plain in zip(timed, recognizer.transcribe(clips, sample_rate=16000), strict=True):
        assert found.text == plain.text
        assert "".join(word.word for word in found.words) == "".join(plain.text.split())
    assert 3.5 <= timed[0].words[0].start <= timed[0].words[-1].end <= 6
