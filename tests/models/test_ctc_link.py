"""SLAM-ASR with an encoder that has a CTC head: the link, the check and word times."""

import gc
import itertools
import math
import weakref
from collections import Counter
from random import Random

import numpy as np
import pytest
import torch
from small import babble, demo_rows, write_jsonl
from tiny_hub import batch_of, build

import harken
from harken.batch import Batch
from harken.config.auto import CorpusFacts
from harken.config.composition import compose_recipe
from harken.data.reading import ReadOptions
from harken.data.sets import read_test_set
from harken.decoding.bias import Bias
from harken.decoding.confusions import confusion_network
from harken.decoding.cross_check import Heard
from harken.decoding.search import Search
from harken.encoders.base import Encoder, Head
from harken.errors import HarkenError
from harken.inference.recognizer import Recognizer
from harken.inference.transcription import Chunk, assemble
from harken.models import SpeechFacts
from harken.models.ctc_link import mishear, nearest, slots_of
from harken.models.prompts import Context, Lexicon
from harken.models.slam import SlamSpec
from harken.sequences import Padded

LETTERS = " ABCDEFGHIJKLMNOPQRSTUVWXYZ"
SENTENCE = "set a timer for one two three minutes"


class Spelled(Encoder):
    """Its inputs are the logits of its head."""

    output_dim = feature_dim = len(LETTERS) + 1
    sample_rate, frame_seconds = 50, 0.02
    head = Head(list(LETTERS), torch.eye(output_dim), torch.zeros(output_dim))

    def output_lengths(self, num_samples):
        return num_samples

    def forward(self, inputs, seeds=None):
        return inputs


def spoken(text, **rivals):
    """Two frames for each letter, the second a blank. `i=("a", 1)` puts an `a` one nat below each `i`."""
    logits = torch.zeros(2 * len(text), len(LETTERS) + 1)
    logits[1::2, -1] = 30
    for place, letter in enumerate(text):
        logits[2 * place, LETTERS.index(letter.upper())] = 30
        if letter in rivals:
            logits[2 * place, LETTERS.index(rivals[letter][0].upper())] = 30 - rivals[letter][1]
    return logits


def linked(hub, llm="llama", **settings):
    parts = {"llm": {"source": hub(llm)}, "link": "ctc", "projector": {"kind": "linear"}}
    spec = SlamSpec.parse(parts | settings)
    tokenizer = spec.llm.own_tokenizer(None)
    torch.manual_seed(0)
    return spec.build(Spelled(), tokenizer).eval(), tokenizer


def batch_saying(tokenizer, texts, **options):
    targets = Padded.from_rows([torch.tensor(tokenizer.encode(text), dtype=torch.int64) for text in texts])
    return Batch(list(texts), Padded.from_rows([spoken(text or "  ") for text in texts]), targets, **options)


def make_it_write(model, tokens, monkeypatch):
    script = itertools.chain(tokens, itertools.repeat(model.prompt.end))
    ids = torch.arange(model.llm.num_tokens)
    monkeypatch.setattr(model.llm, "logits", lambda states: 30.0 * (ids == next(script))[None])


@pytest.mark.parametrize("seed", range(3))
def test_a_slots_probabilities_are_the_sums_over_all_paths(seed):
    pieces, exact = ["a", " "], Counter()
    log_probs = torch.randn(3, 3, generator=torch.Generator().manual_seed(seed)).log_softmax(-1).numpy()
    for path in itertools.product(range(3), repeat=3):
        text = "".join([*pieces, ""][token] for token, _ in itertools.groupby(path))
        exact[" ".join(text.split())] += math.exp(log_probs[range(3), path].sum())
    (slot,) = confusion_network(log_probs, pieces, Bias(Search(), pieces))
    assert slot.choices == pytest.approx(dict(exact), abs=1e-5)
    assert slot.best == exact.most_common(1)[0][0]


def test_a_word_piece_that_lasts_two_frames_is_heard_once():
    pieces = [" on", " off"]
    shares = np.array([[0, 0, 1], [0.6, 0, 0.4], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 0]])
    slots = confusion_network(np.log(shares + 1e-9), pieces, Bias(Search(), pieces))
    assert [slot.best for slot in slots] == ["on", "off", "off"]


@pytest.mark.parametrize("llm", ["gpt2", "llama", "gemma4"])
@torch.no_grad()
def test_before_training_the_llm_reads_clear_speech_as_its_text(hub, llm):
    model, tokenizer = linked(hub, llm)
    batch, network = batch_saying(tokenizer, [SENTENCE, "", "turn the light on"]), model.llm.network
    expected, prompt = 0, model.prompt
    for text in batch.targets.rows():
        start, answer = [*prompt.before, *text, *prompt.after], [*text, prompt.end]
        logits = network(torch.tensor([[*start, *answer]])).logits[0, len(start) - 1 : -1]
        expected += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
    loss = model(batch)
    torch.testing.assert_close(loss.sum, expected)
    assert loss.count == batch.targets.lengths.sum() + 3  # One end a row.
    model.in_first_stage, model.encoder = True, None  # From text alone.
    torch.testing.assert_close(model(batch).sum, expected)


@torch.no_grad()
def test_a_word_in_doubt_is_a_mixture_of_its_spellings(hub):
    model, tokenizer = linked(hub, ctc_link={"temperature": 2})
    logits = spoken("on", n=("f", 2 * math.log(3)))
    (slot,) = model.link.hear(torch.zeros(4, 1), logits.log_softmax(-1), Context(), 1.0)
    assert (slot.choices["on"], slot.choices["of"]) == pytest.approx((0.75, 0.25), abs=1e-3)
    on, of = (model.llm.embed(torch.tensor(tokenizer.encode(word)[:1])) for word in ("on", "of"))
    found = model.link([slot], model.llm, model.frame_norm, None, room=9)
    torch.testing.assert_close(found[:1], 0.75 * on + 0.25 * of, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("context", "heard"),
    [
        (Context(), "the tomer"),
        (Context(hotwords=["Timer", "B52", "東京"]), "the timer"),
        (Context(hotwords=["tamer"]), "the tomer"),
        (Context(prompt="Of thy Tumer."), "the tomer"),
    ],
)
def test_a_listed_word_wins_only_where_the_speech_allows_it(hub, context, heard):
    model, _ = linked(hub)
    logits = spoken("the tomer", o=("i", 3))
    slots = model.link.hear(torch.zeros(3, 1), logits.log_softmax(-1), context, 1.0)
    assert " ".join(slot.best for slot in slots) == heard


def test_a_prompts_rare_words_are_favoured_as_hot_words_are(hub):
    logits = spoken("quoz", o=("i", 3)).log_softmax(-1)
    (slot,) = linked(hub)[0].link.hear(torch.zeros(1, 1), logits, Context("On the Quiz, today."), 1.0)
    assert slot.best == "quiz"


def test_a_long_list_is_cut_to_the_words_that_are_most_like_the_speech():
    assert nearest(["zzz", "Timmer", "qqq", "lite"], slots_of("the light timer"), 2) == ["Timmer", "lite"]


def test_mishearing_is_right_as_often_as_it_says():
    lexicon, words = Lexicon([SENTENCE]), slots_of(SENTENCE) * 250
    noisy = mishear(words, 0.5, lexicon, Context(), Random(0))
    doubtful = [(slot, word.best) for slot, word in zip(noisy, words, strict=True) if len(slot.choices) > 1]
    assert len(doubtful) == pytest.approx(1000, rel=0.15)
    claimed = np.mean([slot.choices[slot.best] for slot, _ in doubtful])
    assert np.mean([slot.best == word for slot, word in doubtful]) == pytest.approx(claimed, abs=0.04)


@pytest.mark.parametrize("llm", ["gpt2", "llama"])
@torch.no_grad()
def test_a_batch_writes_what_each_clip_writes_alone_and_silence_writes_nothing(hub, llm):
    model, _ = linked(hub, llm)
    model.link.gate.fill_(0.5)
    clips = [spoken(SENTENCE, o=("a", 1)), spoken(" " * 9), spoken("one"), spoken("")]
    together = model.decode(Padded.from_rows(clips), Search(beam=2))
    alone = [model.decode(Padded.from_rows([clip]), Search(beam=2))[0] for clip in clips]
    assert [found.tokens for found in together] == [found.tokens for found in alone]
    assert [bool(found.tokens) for found in together] == [True, False, True, False]


@pytest.mark.parametrize("llm", ["gpt2", "llama"])
@torch.no_grad()
def test_a_batch_writes_what_transformers_writes_after_each_clips_text(hub, llm):
    model, tokenizer = linked(hub, llm)
    texts, prompt = ["one", SENTENCE], model.prompt
    for text, found in zip(texts, model.decode(batch_saying(tokenizer, texts).inputs), strict=True):
        start = torch.tensor([[*prompt.before, *tokenizer.encode(text), *prompt.after]])
        plain = model.llm.network.generate(
            inputs_embeds=model.llm.embed(start), max_new_tokens=len(found.tokens), pad_token_id=prompt.end
        )
        assert found.tokens == tuple(plain[0].tolist())


@pytest.mark.parametrize("chat", [False, True])
@torch.no_grad()
def test_training_and_decoding_read_the_same_prompt_with_no_token_lost_or_doubled(hub, chat):
    import transformers

    model, tokenizer = linked(hub, prompt={"template": "Hear:{audio} Say: ", "chat": chat})
    batch, read = batch_saying(tokenizer, ["one two"], prompts=["On <|endoftext|>"]), []
    run = model.llm.run
    model.llm.run = lambda inputs, **options: read.append(inputs[0]) or run(inputs, **options)
    model(batch)
    model.search_with_prompts(batch.inputs, model.complete(Search()), [None], batch.prompts)
    table = model.llm.embed(torch.arange(model.llm.num_tokens))
    trained, decoded = (torch.cdist(inputs, table).argmin(1).tolist() for inputs in read[:2])
    assert trained == decoded + tokenizer.encode("one two")
    assert decoded.count(model.prompt.end) == chat  # The chat template's own.
    text = transformers.AutoTokenizer.from_pretrained(hub("llama")).decode(decoded)
    assert "On <|endoftext|>\n" in text
    assert text.endswith("Hear: one two Say: <|endoftext|>assistant:" if chat else "Hear: one two Say:")


@torch.no_grad()
def test_a_model_that_never_ends_is_capped_by_what_was_heard_and_by_duration(hub, monkeypatch):
    model, tokenizer = linked(hub)
    monkeypatch.setattr(model.llm, "logits", lambda states: 9.0 * (torch.arange(292) == 5)[None])
    slow = Padded.from_rows([spoken("one two" + " " * 243)])
    (found,) = model.decode(slow)
    assert (len(found.tokens), found.flags[0]) == (2 * len(tokenizer.encode("one two")) + 8, "capped")
    model.cap.tokens_per_second.fill_(0)
    assert len(model.decode(slow)[0].tokens) == 8


def test_a_row_is_held_against_the_context_by_its_text_and_one_that_just_fits_trains(hub):
    model, tokenizer = linked(hub, "gpt2", prompt={"hotwords": {"share": 1}})
    model.observe(SpeechFacts([5], 4.0, texts=[SENTENCE]))
    most = (128 - len(model.prompt.before) - len(model.prompt.after)) // 2
    assert model.reject_reason(5000, [7] * most) is None
    assert model.reject_reason(5000, [7] * (most + 1)).reason == "beyond_context"
    batch = batch_saying(tokenizer, ["q" * (most - 1)])
    loss = model.train()(batch)
    assert loss.sum.isfinite()
    assert loss.count == most + 1


@torch.no_grad()
def test_decoding_batches_of_different_widths_keeps_no_tensor(hub):
    model, _ = linked(hub, ctc_check="replace")
    made = []
    for layer in (model.llm.network.lm_head, model.llm.network.model.norm, model.link):
        layer.register_forward_hook(lambda module, given, output: made.append(weakref.ref(output)))
    model.cap.tokens_per_second.fill_(0)
    search = Search(timestamps=True)
    found = [model.decode(Padded.from_rows([spoken("one " * count)]), search) for count in (29, 11)]
    gc.collect()
    assert (len(found), bool(made)) == (2, True)
    assert not any(tensor() is not None for tensor in made)


def test_speech_that_is_heard_as_more_tokens_than_the_context_holds_still_trains_and_decodes(hub):
    model, tokenizer = linked(hub, "gpt2")
    batch = batch_saying(tokenizer, ["one"])
    batch.inputs = Padded.from_rows([spoken("q z " * 60)])
    assert model(batch).sum.isfinite()
    assert model.decode(batch.inputs)[0].flags


@pytest.mark.parametrize("link", ["ctc", "frames"])
@pytest.mark.parametrize(
    ("written", "fault"),
    [
        ("set a timer for 1 2 3 minutes.", None),
        ("set a", "incomplete"),
        (f"{SENTENCE} minutes minutes minutes", "invented"),
        ("turn the light on and off and on and off", "invented"),
    ],
)
@torch.no_grad()
def test_the_ctc_head_catches_an_llm_that_stops_early_loops_or_invents(
    hub, monkeypatch, link, written, fault
):
    for check in ("flag", "replace"):
        model, tokenizer = linked(hub, link=link, ctc_check=check)
        make_it_write(model, tokenizer.encode(written), monkeypatch)
        (found,) = model.decode(Padded.from_rows([spoken(SENTENCE)]))
        replaced = fault and check == "replace"
        assert tokenizer.decode(found.tokens) == (SENTENCE if replaced else written)
        assert found.flags == tuple(filter(None, [fault, replaced and "replaced"]))


def test_a_long_number_in_digits_is_no_fault():
    heard = Heard.of(spoken("seven three eight seven three four five").log_softmax(-1).numpy(), LETTERS)
    assert (heard.fault("738-7345"), heard.fault("7")) == (None, "incomplete")


@pytest.mark.parametrize("link", ["ctc", "frames"])
@torch.no_grad()
def test_words_get_the_times_of_the_letters_that_the_head_heard(hub, monkeypatch, link):
    model, tokenizer = linked(hub, link=link, ctc_check="flag")
    make_it_write(model, tokenizer.encode("Turn the light, on"), monkeypatch)
    found = model.decode(Padded.from_rows([spoken("turn the laght on")]), Search(timestamps=True))
    words = assemble([Chunk(1.0, found)], tokenizer, 0.02, 1).words
    times = [(word.word, word.start, word.end) for word in words]
    assert times == [("Turn", 0, 0.14), ("the", 0.2, 0.3), ("light,", 0.36, 0.54), ("on", 0.6, 0.66)]
    assert [word.confidence for word in words] == [1, 1, 0, 1]


def test_a_recording_beyond_the_context_is_heard_in_pieces_whose_words_keep_their_order(hub):
    settings = {"kind": "slam", "llm": {"source": hub("gpt2")}, "link": "ctc", "ctc_check": "replace"}
    model, tokenizer = build({"source": hub("wav2vec2-sure"), "frozen": True}, settings)
    (found,) = Recognizer(model, tokenizer).transcribe(babble(7), sample_rate=16000, timestamps=True)
    starts = [word.start for word in found.words]
    assert (len(found.segments) > 1, found.segments[-1].end) == (True, 7)
    assert [word.word for word in found.words] == found.text.split() != []
    assert starts == sorted(starts)


def test_times_never_go_back_whatever_is_written():
    random = Random(0)
    for _ in range(200):
        said, written = ("".join(random.choices("ab ", k=random.randrange(9))) for _ in range(2))
        spans = Heard.of(spoken(said).log_softmax(-1).numpy(), LETTERS).spans(written)
        starts = [span.start for span in spans]
        assert (len(spans), starts) == (len(written), sorted(starts))


@pytest.mark.parametrize("family", ["wav2vec2", "parakeet"])
def test_an_encoder_that_trains_is_held_to_its_head(hub, family):
    settings = {"kind": "slam", "llm": {"source": hub("llama")}, "link": "ctc", "projector": "linear"}
    model, tokenizer = build({"source": hub(family)}, settings)
    loss = model(batch_of(model, tokenizer, [8000, 2000], ["Turn on 2", SENTENCE]))
    assert loss.parts["encoder_ctc"] > 0
    loss.sum.backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in model.encoder.parameters())


def test_settings_that_need_a_head_are_refused_without_one(hub):
    llm = {"kind": "slam", "llm": {"source": hub("llama")}}
    with pytest.raises(HarkenError, match="need an encoder with a CTC head"):
        build({"source": hub("hubert")}, llm | {"link": "ctc"})
    with pytest.raises(HarkenError, match="drifts away"):
        build({"source": hub("wav2vec2")}, llm | {"ctc_check": "flag"})


@pytest.mark.parametrize(
    ("text", "warns"), [("Set a timer, for one.", False), ("zet de wekker op een", True)]
)
def test_a_head_that_mishears_the_training_speech_gets_a_warning(hub, caplog, text, warns):
    linked(hub)[0].observe(SpeechFacts([5], 4.0, examples=[(spoken("set a timer for one"), text)]))
    assert ("recipe=finetune_ctc" in caplog.text) == warns


@pytest.mark.parametrize(
    ("encoder", "settings", "expected"),
    [
        ("wav2vec2", [], ("ctc", True, "replace", 0.25)),
        ("wav2vec2", ["model.llm.lora=false", "model.ctc_check=none"], ("ctc", False, "none", 0.25)),
        ("wav2vec2", ["model.link=frames"], ("frames", False, "flag", 0)),
        ("wav2vec2", ["model.link=frames", "encoder.frozen=false"], ("frames", False, "none", 0)),
        ("wav2vec2", ["model.link=ctc"], ("ctc", True, "replace", 0.25)),
        ("wav2vec2", ["model.ctc_weight=0"], ("ctc", True, "replace", 0.25)),
        ("wav2vec2", ["model.ctc_weight=0", "schedule.first_stage_share=0"], ("frames", False, "flag", 0)),
        ("whisper", [], ("frames", False, "none", 0)),
    ],
)
def test_the_recipe_links_by_ctc_where_the_encoder_has_a_head(hub, encoder, settings, expected):
    recipe = compose_recipe(["recipe=slam_asr", f"encoder={hub(encoder)}", f"llm={hub('llama')}", *settings])
    model = recipe.resolve().pinned(None).model
    assert (model.link, bool(model.llm.lora), model.ctc_check, model.prompt.hotwords.share) == expected


@pytest.mark.parametrize(
    ("settings", "english", "source"),
    [
        ([], True, "nvidia/parakeet-ctc-0.6b"),
        ([], False, "openai/whisper-tiny"),
        (["encoder=whisper"], True, "openai/whisper-tiny"),
        (["encoder.window=full"], True, "openai/whisper-tiny"),
        (["encoder.revision=main"], True, "openai/whisper-tiny"),
    ],
)
def test_the_default_encoder_is_parakeet_only_for_english(settings, english, source):
    recipe = compose_recipe(["recipe=slam_asr", "size=tiny", *settings])
    assert recipe.resolve(CorpusFacts(may_be_english=english)).encoder.source == source


@pytest.mark.parametrize(
    ("fields", "english"),
    [({}, True), ({"language": "en-GB"}, True), ({"language": "nl"}, False), ({"text": "ein Bär"}, False)],
)
def test_a_corpus_may_be_english_unless_its_rows_or_its_letters_say_otherwise(tmp_path, fields, english):
    manifest = write_jsonl(tmp_path / "rows.jsonl", [row | fields for row in demo_rows(2)])
    assert CorpusFacts.of(read_test_set(manifest, ReadOptions()), str).may_be_english == english


def test_a_run_takes_a_saved_models_head_with_its_encoder(hub, trained, tmp_path):
    overrides = {"encoder": str(trained), "llm": hub("llama"), "projector": "linear"}
    module, _ = harken.build("slam_asr", train=demo_rows(3), dev=demo_rows(1, "dev"), overrides=overrides)
    module.save(tmp_path / "model")
    source, model = (harken.load(run).model for run in (trained, tmp_path / "model"))
    assert model.link
    assert model.head.pieces == source.head.pieces
    torch.testing.assert_close(model.head.weight, source.head.weight, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("said", "starts"),
    [("да нет да", [0, 0.12, 0.28]), ("東京都", [0, 0.04, 0.08])],
    ids=["spaced", "unspaced"],
)
@torch.no_grad()
def test_words_that_the_llm_spells_in_bytes_get_their_own_times(hub, monkeypatch, said, starts):
    model, tokenizer = linked(hub, ctc_check="flag")
    letters = dict(zip(dict.fromkeys(f" {said}"), LETTERS, strict=False))
    model.head.pieces = [*letters, *LETTERS[len(letters) :]]
    make_it_write(model, tokenizer.encode(said), monkeypatch)
    clip = spoken("".join(map(letters.get, said)) + " " * 9)
    found = model.decode(Padded.from_rows([clip]), Search(timestamps=True))
    assert [word.start for word in assemble([Chunk(1.0, found)], tokenizer, 0.02, 1).words] == starts


def test_a_number_in_digits_lasts_as_long_as_its_words():
    heard = Heard.of(spoken("call seven three eight back").log_softmax(-1).numpy(), LETTERS)
    assert [span[:2] for span in heard.spans(["call", " 738", " back"])] == [(0, 7), (10, 43), (46, 53)]


def test_a_row_that_the_model_labelled_with_other_tokens_adds_nothing_to_the_projectors_loss(hub):
    model, tokenizer = linked(hub, ctc_weight=1)
    model.observe(SpeechFacts(sorted(tokenizer.encode("q")), 4.0))
    known = batch_saying(tokenizer, ["q"])
    mixed = batch_saying(tokenizer, ["q", "b", "one"])
    known.inputs, mixed.inputs = (Padded.from_rows([spoken(SENTENCE)] * count) for count in (1, 3))
    torch.testing.assert_close(model(mixed).parts["ctc"], model(known).parts["ctc"])


@pytest.mark.parametrize(("chat", "header"), [(False, "<|start|>"), (True, "<|start|>user: ")])
def test_a_prompt_follows_the_header_though_the_template_has_control_tokens(hub, chat, header):
    model, _ = linked(hub, prompt={"template": "<|start|>{audio}<|endoftext|>", "chat": chat})
    before, _ = model.prompter.around(Context("Topic"))
    assert model.spec.llm.read("AutoTokenizer").decode(before) == f"{header}Topic\n<|start|>"
