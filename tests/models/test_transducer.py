"""The transducer's searches, against transformers' and exhaustive ones, and what is built on them."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from small import babble, batch_for, small_encoder, small_transducer
from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderModelOutput

from harken.decoding.bias import Bias
from harken.decoding.search import Search
from harken.decoding.transducer import TransducerOutput, transducer_search
from harken.errors import HarkenError
from harken.inference.aligning import aligner_for
from harken.inference.recognizer import Recognizer
from harken.inference.transcription import Segment, Word
from harken.models import SpeechFacts
from harken.models.transducer import TransducerSpec
from harken.nn.weights import decoding_precision, mark, store_frozen_in_bf16
from harken.sequences import Padded
from harken.testing import random_inputs
from harken.text.ngrams import arpa_lines
from harken.text.tokenizers import CharacterTokenizer

TDT = (0, 1, 2, 3, 4)


@torch.no_grad()
def sharpened(model, blank_bias=2.0):
    """An untrained model that writes varied text, with blanks between."""
    for weight in (model.joiner.output.weight, model.joiner.prediction_projection.weight):
        weight *= 6
    model.joiner.output.bias[model.joiner.blank] += blank_bias
    return model.eval()


@torch.no_grad()
def search(model, inputs, **options):
    return model.search(inputs, model.complete(Search(**options)), [None] * len(inputs))


def parakeet_with_weights_of(model, frames):
    encoder = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    settings = {"vocab_size": 11, "blank_token_id": 10, "decoder_hidden_size": 16, "encoder_config": encoder}
    settings["max_symbols_per_step"] = model.spec.max_symbols_per_frame
    if model.spec.durations:
        peer = hf.ParakeetForTDT(hf.ParakeetTDTConfig(**settings))
    else:
        peer = hf.ParakeetForRNNT(hf.ParakeetRNNTConfig(**settings))
    peer.decoder.embedding, peer.decoder.lstm = model.predictor.embedding, model.predictor.lstm
    peer.decoder.decoder_projector, peer.joint.head = model.joiner.prediction_projection, model.joiner.output
    heard = ParakeetEncoderModelOutput(frames, pooler_output=model.joiner.frame_projection(frames))
    peer.get_audio_features = lambda **_: heard
    return peer.eval()


@pytest.mark.parametrize(("durations", "max_symbols"), [((), 2), (TDT, 10)])
def test_greedy_search_writes_transformers_tokens_at_its_frames(durations, max_symbols):
    """The model trains a little, because transformers' TDT never leaves a frame at which it loops."""
    model = small_transducer("lstm", durations=durations, max_symbols_per_frame=max_symbols).eval()
    inputs = random_inputs(model.encoder, [16000, 3000, 9000])
    texts = Padded.from_rows([torch.tensor([4, 4, 1, 7]), torch.arange(8), torch.tensor([9, 2, 5])])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    with torch.no_grad():
        encoded = model.encoder(inputs)
    for _ in range(40):
        optimizer.zero_grad()
        model.transducer_losses(encoded, texts)["transducer"].sum().backward()
        optimizer.step()
    model.requires_grad_(False)
    model.joiner.output.bias[10] -= 1.5  # It is still unsure when to write.
    found = model.decode(inputs, Search(timestamps=True))
    for best, frames in zip(found, encoded.rows(), strict=True):
        output = parakeet_with_weights_of(model, frames[None]).generate(
            input_features=torch.zeros(1, 8, 80),
            decoder_start_token_id=10,
            suppress_tokens=list(range(11, 11 + len(durations))) or None,
            max_new_tokens=1000,
        )
        classes, starts = output.sequences[0], (output.durations.cumsum(1) - output.durations)[0]
        assert 0 < len(best.tokens) < len(classes) - 1
        assert list(best.tokens) == classes[classes != 10].tolist()
        assert [span.start for span in best.spans] == starts[classes != 10].tolist()
    assert any(span.start == span.stop for best in found for span in best.spans)  # Two tokens at one frame.


def log_probability(model, frames, text):
    """Of all the ways to write `text`. As in any search, the last step may pass the last frame."""
    predictions = model.predictor(Padded.from_rows([torch.tensor(text, dtype=torch.int64)])).data[0]
    projected = model.joiner.frame_projection(frames), model.joiner.prediction_projection(predictions)
    classes, lasting = (each.double().exp() for each in model.joiner(projected[0][:, None], projected[1]))

    def rest(frame, position):
        if frame >= len(frames):
            return float(position == len(text))
        steps = list(zip(model.spec.durations, lasting[frame, position].tolist(), strict=True))
        total = classes[frame, position, -1].item() * sum(
            chance * rest(frame + count, position) for count, chance in steps or [(1, 1)] if count
        )
        if position < len(text):
            total += classes[frame, position, text[position]].item() * sum(
                chance * rest(frame + count, position + 1) for count, chance in steps or [(0, 1)]
            )
        return total

    return math.log(rest(0, 0))


@pytest.mark.parametrize("bias", ["none", "hotwords", "lm"])
@pytest.mark.parametrize(("predictor", "durations"), [("stateless", ()), ("lstm", (0, 1, 2))])
@torch.no_grad()
def test_a_wide_beam_finds_the_list_of_exhaustive_search(predictor, durations, bias, monkeypatch, tmp_path):
    model = sharpened(small_transducer(predictor, vocab_size=3, durations=durations), blank_bias=0)
    model.pieces = [" a", "b", " b"]
    monkeypatch.setattr("harken.decoding.transducer._MOST_GIVEN_UP", math.inf)
    monkeypatch.setattr(model.cap, "forward", lambda seconds: torch.full((len(seconds),), 3))
    options = {"none": {}, "hotwords": {"hotwords": ["ab b"]}, "lm": {"lm": tmp_path / "lm.arpa"}}[bias]
    if bias == "lm":
        pytest.importorskip("flashlight.lib.text.decoder.kenlm", reason="The lm extra is not installed")
        options["lm"].write_text("\n".join(arpa_lines([["ab", "b"], ["b", "a"], ["ab"]], 2)) + "\n")
    extra = Bias(Search(**options), model.pieces)

    def score(frames, text):
        *_, state = itertools.accumulate(text, extra.extend, initial=extra.start())
        return log_probability(model, frames, text) + extra.final(state)

    inputs = random_inputs(model.encoder, [3000, 2400])
    texts = [text for length in range(4) for text in itertools.product(range(3), repeat=length)]
    lists = search(model, inputs, beam=50, nbest=5, **options)
    for found, frames in zip(lists, model.encoder(inputs).rows(), strict=True):
        best = sorted(((score(frames, text), text) for text in texts), reverse=True)[:5]
        assert [hypothesis.tokens for hypothesis in found] == [text for _, text in best]
        assert [hypothesis.score for hypothesis in found] == pytest.approx([s for s, _ in best], abs=1e-4)


class LosesItsPlace:
    """A predictor and a joiner that hear a word in each frame, until they have missed one."""

    blank, durations, prediction_projection = 1, (), torch.nn.Identity()

    def start(self):
        return torch.tensor([-1.0])

    def step(self, tokens, counts):
        return counts + 1, counts + 1

    def __call__(self, times, counts):
        return torch.where(times == counts, torch.tensor([0.0, -6]), torch.tensor([-30.0, 0])), None


def test_an_n_gram_model_cannot_silence_words_that_are_clearly_heard(tmp_path):
    pytest.importorskip("flashlight.lib.text.decoder.kenlm", reason="The lm extra is not installed")
    (path := tmp_path / "lm.arpa").write_text("\n".join(arpa_lines([["other", "words"]], 2)) + "\n")
    frames, model = Padded.from_rows([torch.arange(8.0)[:, None]]), LosesItsPlace()
    output = TransducerOutput(frames, model, model, [" name"], [99], 10)
    ((found,),) = transducer_search(Search(beam=4, lm=path), output)
    assert found.tokens == (0,) * 8


@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.parametrize(("predictor", "durations"), [("stateless", TDT), ("lstm", ())])
@torch.no_grad()
def test_a_batch_gives_the_text_and_times_of_one_utterance_at_a_time(predictor, durations, beam):
    model = sharpened(small_transducer(predictor, durations=durations, max_symbols_per_frame=2))
    inputs, options = random_inputs(model.encoder, [9000, 16000, 0, 100]), Search(beam=beam, timestamps=True)
    together = model.decode(inputs, options)
    alone = [model.decode(Padded.from_rows([clip]), options)[0] for clip in inputs.rows()]
    for found, expected in zip(together, alone, strict=True):
        assert found.tokens == expected.tokens
        assert found.score == pytest.approx(expected.score, abs=1e-3)
        assert [span[:2] for span in found.spans] == [span[:2] for span in expected.spans]
    assert [bool(found.tokens) for found in together] == [True, True, False, False]


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("durations", [(), TDT])
def test_a_model_that_never_ends_is_capped_and_flagged(durations, beam):
    model = sharpened(small_transducer(durations=durations), blank_bias=-100)
    model.joiner.output.bias.data[[3, *([11] if durations else [])]] += 100  # One token, of no duration.
    model.observe(SpeechFacts([3], top_token_rate=6))
    ((found,),) = search(model, random_inputs(model.encoder, [32000]), beam=beam)
    assert found.tokens == (3,) * round(1.5 * 6 * 2 + 8)
    assert found.flags == ("capped", "looping")


@pytest.mark.parametrize("beam", [1, 3])
def test_a_diverged_model_writes_nothing(beam):
    model = small_transducer().eval()
    model.joiner.output.weight.data.fill_(torch.nan)
    ((found,),) = search(model, random_inputs(model.encoder, [8000]), beam=beam)
    assert (found.tokens, found.score) == ((), -math.inf)


def test_a_frozen_lstm_stored_in_bf16_trains_and_decodes():
    model = sharpened(small_transducer("lstm", durations=TDT))
    batch = batch_for(model, [9000, 5000], [[1, 2], [3]])
    expected = model(batch).sum, search(model, batch.inputs, beam=2)[0][0].score
    for part in (model.encoder, model.predictor, model.joiner.output):
        mark(part.requires_grad_(False), "borrowed")
    store_frozen_in_bf16(model)
    with decoding_precision(model):
        loss, score = model(batch).sum, search(model, batch.inputs, beam=2)[0][0].score
    loss.backward()
    assert model.predictor.lstm.weight_hh_l0.dtype == torch.bfloat16
    assert model.joiner.frame_projection.weight.grad.any()
    torch.testing.assert_close((loss, score), expected, rtol=0.05, atol=0)


@pytest.mark.parametrize("encoder", ["conformer", "transformer", "lstm"])
def test_every_weight_gets_a_gradient_but_the_encoders_in_the_first_stage(encoder):
    model = small_transducer(encoder=encoder, loss="pruned", ctc_weight=0.3, durations=TDT)
    batch = batch_for(model, [16000, 9000], [[1, 2, 2], []])
    for model.in_first_stage in (True, False):
        loss = model(batch)
        loss.sum.backward()
        idle = {name.partition(".")[0] for name, weight in model.named_parameters() if weight.grad is None}
        assert idle == ({"encoder"} if model.in_first_stage else set())
    assert list(loss.parts) == ["transducer", "simple", "ctc"]
    assert loss.count == 3 + 2


def test_what_cannot_be_learned_is_refused_by_name():
    model = small_transducer()
    with pytest.raises(HarkenError, match="'utt-1' has the token id 10"):
        model(batch_for(model, [8000, 8000], [[1], [10]]))
    with pytest.raises(HarkenError, match="'utt-0' is too short"):
        model(batch_for(model, [100, 8000], [[1], [2]]))
    assert model.reject_reason(100, []).reason == "too_short"
    assert model.reject_reason(3000, [1] * 20) is None
    assert "max_symbols_per_frame" in model.reject_reason(3000, [1] * 200).message
    assert small_transducer(ctc_weight=0.3).reject_reason(3000, [1] * 20).reason == "text_too_long"


def recognizer_of(marks="", **settings):
    tokenizer, encoder = CharacterTokenizer(f" abcdefghijklmnopqrstuvwxyz{marks}"), small_encoder()
    model = TransducerSpec(joiner_dim=16, predictor={"dim": 16}, **settings).build(encoder, tokenizer)
    model.joiner.output.bias.data[0] += 4
    model.window_seconds.fill_(2)
    return Recognizer(sharpened(model, blank_bias=0), tokenizer)


def test_the_words_of_a_long_recording_keep_its_clock():
    recognizer = recognizer_of(durations=TDT)
    audio = np.concatenate([babble(3), np.zeros(4 * 16000, np.float32), babble(2)])
    (result,) = recognizer.transcribe(audio, sample_rate=16000, timestamps=True)
    times = [time for word in result.words for time in (word.start, word.end)]
    assert [word.word for word in result.words] == result.text.split()
    assert times == sorted(times)
    assert times[0] < 1
    assert 8 < times[-1] <= 9
    assert not any(3.6 < time < 6.4 for time in times)
    assert 0 < result.confidence < 1


def test_a_ctc_head_has_its_own_search():
    recognizer = recognizer_of(ctc_weight=0.3)
    (frames,) = recognizer.log_probs(babble(1), sample_rate=16000)
    tokens = [best for best, _ in itertools.groupby(frames.argmax(1)) if best < frames.shape[1] - 1]
    (result,) = recognizer.transcribe(babble(1), sample_rate=16000, method="ctc")
    assert result.text == recognizer.tokenizer.decode(tokens)
    assert recognizer.search.method == "transducer"


@pytest.mark.parametrize("hotwords", [(), ("a", "b")])
@torch.no_grad()
def test_a_ctc_head_ranks_the_beam_again_and_hot_words_keep_their_weight(hotwords):
    model = recognizer_of(ctc_weight=0.3, durations=[1]).model
    inputs = Padded.from_rows([torch.from_numpy(babble(1)[:length]) for length in (9000, 6000, 10)])
    options = {"beam": 4, "nbest": 4, "hotwords": hotwords}
    plain, again = search(model, inputs, **options), search(model, inputs, ctc_weight=0.75, **options)
    bias = Bias(Search(hotwords=hotwords), model.pieces)
    for before, after, frames in zip(plain[:2], again, model.ctc_log_probs(inputs).rows(), strict=False):
        expected = {}
        for text in before:
            lengths = torch.tensor(len(frames)), torch.tensor(len(text.tokens))
            loss = torch.nn.CTCLoss(len(model.pieces), "sum")(frames, torch.tensor(text.tokens), *lengths)
            bonus = bias.total(text.tokens)
            expected[text.tokens] = 0.25 * (text.score - bonus) - 0.75 * min(float(loss), 1e4) + bonus
        assert [text.tokens for text in after] == sorted(expected, key=expected.get, reverse=True)
        assert [text.score for text in after] == pytest.approx(sorted(expected.values(), reverse=True))
    assert again[2][0].tokens == ()


def test_align_places_a_text_of_another_style_and_skips_other_speech(monkeypatch):
    said = "The chapter begins. Hello, little wurld! Something else entirely. The end."
    heard = [Word(word, index, index + 0.4, 0.9) for index, word in enumerate(said.split())]
    result = SimpleNamespace(words=heard, segments=[Segment(said, 0, 11)])
    monkeypatch.setattr(Recognizer, "stream", lambda *_: [result])
    aligner = aligner_for(recognizer_of(marks=",.!"), 60)
    words, skipped, seconds = aligner.align([], "HELLO 2 LITTLE WORLD THE END")
    assert [word.start for word in words] == [3, 3.4, 4, 5, 9, 10]
    assert [word.end for word in words] == [3.4, 4, 4.4, 5.4, 9.4, 10.4]
    assert [word.confidence for word in words] == [0.9, 0, 0.9, 0.01, 0.9, 0.9]
    assert (skipped, seconds) == ([(0, 2.4), (6, 8.4)], 11)


def test_a_model_with_no_ctc_head_aligns_its_own_text_where_it_heard_it():
    recognizer = recognizer_of(durations=(0, 1, 4, 8))
    (result,) = recognizer.transcribe(babble(4), sample_rate=16000, timestamps=True)
    words, skipped, _ = aligner_for(recognizer, 60).align([babble(4)], result.text.upper())
    assert len(words) > 2
    assert [word.start for word in words] == pytest.approx([word.start for word in result.words], abs=0.1)
    assert not skipped
