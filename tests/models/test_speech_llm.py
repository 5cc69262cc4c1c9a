"""Qwen3-ASR and Granite Speech against plain transformers, on small random models of its classes."""

import gc
import json
import shutil
import weakref
from functools import cache

import numpy as np
import pytest
import tiny_hub
import torch
import transformers as hf
from small import babble
from torch.nn.utils.rnn import pad_sequence

import harken
from harken.batch import Batch
from harken.decoding.search import Search
from harken.inference.recognizer import Recognizer
from harken.models import SpeechFacts
from harken.sequences import Padded
from harken.testing import check_encoder, random_inputs

QWEN, GRANITE, PLUS = "qwen3-asr", "granite-speech", "granite-speech-plus"
every_family = pytest.mark.parametrize("family", [QWEN, GRANITE, PLUS])
both_families = pytest.mark.parametrize("family", [QWEN, GRANITE])

CLIPS = [babble(3)[:37_123], babble(1)[:5000], babble(2)[:17_000]]
TEXTS = ["turn the light on", "", "Set a timer, Zoë."]
PROMPTS = [None, "Names: Zoë.", "say {audio} or {prompt}"]
LANGUAGES = ["en", "French", "de-AT"]
SYSTEM = (
    "Knowledge Cutoff Date: April 2024.\nToday's Date: December 19, 2024.\n"
    "You are Granite, developed by IBM. You are a helpful AI assistant"
)


def build(folder, encoder=None, **settings):
    parts = (
        {"source": str(folder)} | (encoder or {}),
        {"kind": "speech_llm", "source": str(folder)} | settings,
    )
    return tiny_hub.build(*parts)


@pytest.fixture(scope="module")
def ours(hub):
    return cache(lambda family: build(hub(family)))


@pytest.fixture(scope="module")
def theirs(hub):
    return cache(lambda family: Plain(hub(family)))


class Plain:
    """A model used as its card shows."""

    def __init__(self, folder):
        self.network = hf.AutoModelForMultimodalLM.from_pretrained(folder)
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self.tokenizer, self.kind = self.processor.tokenizer, self.network.config.model_type

    def request(self, clip, prompt=None, language=None):
        if self.kind == "qwen3_asr":
            return dict(self.processor.apply_transcription_request(clip, language=language, prompt=prompt))
        text = prompt or "can you transcribe the speech into a written format?"
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"<|audio|>{text}"}]
        if self.kind == "granite_speech_plus":
            chat = [{"role": "user", "content": f"<|audio|> {text}"}]
        chat = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        return dict(self.processor(chat, clip, return_tensors="pt"))

    def example(self, clip, text, prompt, language):
        inputs = self.request(clip, prompt)
        header = f"language {language}<asr_text>" if self.kind == "qwen3_asr" else ""
        answer = torch.tensor([self.tokenizer.encode(header + text + self.tokenizer.eos_token)])
        ids = torch.cat([inputs["input_ids"], answer], 1)
        labels = torch.cat([torch.full_like(inputs["input_ids"], -100), answer], 1)
        return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

    def joined(self, rows):
        """One batch. Each clip keeps its own features, which the processor would make with the padding."""

        def pad(key):
            if key == "input_features" and self.kind == "qwen3_asr":
                return pad_sequence([row[key][0].T for row in rows], True).mT.contiguous()
            side = "right" if key.startswith("input_features") else "left"
            return pad_sequence([row[key][0] for row in rows], True, -100 if key == "labels" else 0, side)

        return {key: pad(key) for key in rows[0]}

    def loss_sum(self, inputs):
        return self.network(**inputs).loss * (inputs["labels"] >= 0).sum()

    def greedy(self, inputs, count):
        written = self.network.generate(**inputs, max_new_tokens=count, do_sample=False)
        ends = np.ravel(self.network.generation_config.eos_token_id).tolist()
        rows = [[*row, ends[0]] for row in written[:, inputs["input_ids"].shape[1] :].tolist()]
        return [row[: min(row.index(end) for end in ends if end in row)] for row in rows]


def inputs_of(clips):
    inputs = Padded.from_rows([torch.from_numpy(clip) for clip in clips])
    return inputs.with_data(inputs.data.masked_fill(~inputs.mask, torch.nan))


def batch_of(tokenizer, clips, texts, **options):
    targets = Padded.from_rows([torch.tensor(tokenizer.encode(text), dtype=torch.int64) for text in texts])
    return Batch([f"utt-{row}" for row in range(len(texts))], inputs_of(clips), targets, **options)


@torch.no_grad()
def search(model, clips, languages=None, prompts=None, **options):
    nothing = [None] * len(clips)
    found = model.search_with_prompts(
        inputs_of(clips), model.complete(Search(**options)), languages or nothing, prompts or nothing
    )
    return [nbest[0] for nbest in found]


@pytest.fixture
def short(ours):
    """Gives a model that writes 8 tokens at most."""

    def limited(family):
        ours(family)[0].cap.tokens_per_second.fill_(0)
        return ours(family)

    return limited


def tokens_read(model, run):
    """All that `run` has the LLM embed."""
    seen = []
    embeddings = model.llm.network.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, given, output: seen.append(given[0].flatten().tolist())):
        run()
    return seen


@every_family
def test_the_loss_equals_transformers_alone_and_in_a_batch(ours, theirs, family):
    (model, tokenizer), plain = ours(family), theirs(family)
    examples = list(map(plain.example, CLIPS, TEXTS, PROMPTS, ["English", "French", "German"]))
    expected = [plain.loss_sum(example) for example in examples]
    for clip, text, prompt, language, wanted in zip(CLIPS, TEXTS, PROMPTS, LANGUAGES, expected, strict=True):
        alone = model(batch_of(tokenizer, [clip], [text], prompts=[prompt], languages=[language]))
        torch.testing.assert_close(alone.sum, wanted, rtol=1e-5, atol=1e-4)
    together = model(batch_of(tokenizer, CLIPS, TEXTS, prompts=PROMPTS, languages=LANGUAGES))
    torch.testing.assert_close(together.sum, sum(expected), rtol=1e-5, atol=1e-4)
    assert together.count == sum(int((example["labels"] >= 0).sum()) for example in examples)


@every_family
def test_greedy_search_equals_transformers_alone_and_in_a_batch(short, theirs, family):
    (model, _), plain = short(family), theirs(family)
    requests = list(map(plain.request, CLIPS, PROMPTS, ["en", "fr", "de"]))
    expected = [plain.greedy(request, 8)[0] for request in requests]
    assert len({token for row in expected for token in row}) > 5
    assert [list(found.tokens) for found in search(model, CLIPS, LANGUAGES, PROMPTS)] == expected
    for clip, language, prompt, wanted in zip(CLIPS, LANGUAGES, PROMPTS, expected, strict=True):
        assert list(search(model, [clip], [language], [prompt])[0].tokens) == wanted


@both_families
def test_one_batch_of_transformers_gives_the_same_loss_and_text(short, theirs, family):
    """Its Granite hears the padding, so that one gets clips of one length."""
    (model, tokenizer), plain = short(family), theirs(family)
    clips = CLIPS if family == QWEN else [clip[:5000] for clip in CLIPS]
    batch = plain.joined(list(map(plain.example, clips, TEXTS, PROMPTS, ["English"] * 3)))
    loss = model(batch_of(tokenizer, clips, TEXTS, prompts=PROMPTS, languages=["en"] * 3))
    torch.testing.assert_close(loss.sum, plain.loss_sum(batch), rtol=1e-4, atol=1e-3)
    expected = plain.greedy(plain.joined(list(map(plain.request, clips, PROMPTS, ["en"] * 3))), 8)
    assert [list(found.tokens) for found in search(model, clips, ["en"] * 3, PROMPTS)] == expected


@both_families
def test_a_beam_finds_the_same_in_any_batch(short, family):
    model, _ = short(family)
    together = search(model, CLIPS, prompts=PROMPTS, beam=3)
    alone = [search(model, [c], prompts=[p], beam=3)[0] for c, p in zip(CLIPS, PROMPTS, strict=True)]
    assert [found.tokens for found in together] == [found.tokens for found in alone]
    assert [found.score for found in together] == pytest.approx([found.score for found in alone], abs=1e-4)


@every_family
def test_the_encoder_predicts_every_length_and_hears_no_padding(ours, theirs, family):
    model, _ = ours(family)
    check_encoder(model.encoder, [0, 1, 160, 256, 257, 319, 320, 4799, 7999, 8160, 16_000, 16_160, 33_333])
    for length in (257, 4640, 4800, 15_999, 16_160):
        ids = theirs(family).request(CLIPS[0][:length])["input_ids"]
        audio = model.encoder.project(model.projector, model.encoder(random_inputs(model.encoder, [length])))
        assert audio.lengths.tolist() == [(ids == theirs(family).network.config.audio_token_id).sum()]


@both_families
def test_no_sound_gives_no_words(short, family):
    model, tokenizer = short(family)
    clips = [np.zeros(16_000, np.float32), CLIPS[0][:320], CLIPS[0][:0]]
    assert [r.text for r in Recognizer(model, tokenizer).transcribe(clips, sample_rate=16_000)] == [""] * 3
    assert search(model, [CLIPS[0][:0]])[0].tokens == ()
    assert search(model, [CLIPS[0][:0], CLIPS[1]])[0].tokens == ()


@both_families
def test_users_text_never_becomes_a_control_token(short, theirs, family):
    (model, tokenizer), added = short(family), theirs(family).tokenizer.get_added_vocab()
    hostile = "a" + " ".join(added) + "{audio}"

    def controls(text):
        batch = batch_of(tokenizer, CLIPS[1:2], [text], prompts=[text], languages=["en"])
        trained = tokens_read(model, lambda: model(batch))
        decoded = tokens_read(model, lambda: search(model, CLIPS[1:2], prompt=text, hotwords=[text]))[:1]
        return [token for row in trained + decoded for token in row if token in added.values()]

    assert controls(hostile) == controls("a")
    assert tokenizer.decode(tokenizer.encode(hostile)) == hostile


@pytest.mark.parametrize(
    ("family", "prompt", "text"),
    [
        (QWEN, None, "Zoë, New York"),
        (QWEN, "A call. ", "A call.\nZoë, New York"),
        (GRANITE, None, "can you transcribe the speech into a written format? Keywords: Zoë, New York"),
        (PLUS, "Write it. ", "Write it. Keywords: Zoë, New York"),
    ],
)
def test_hot_words_go_into_the_prompt_in_the_familys_own_way(short, theirs, family, prompt, text):
    (model, tokenizer), plain = short(family), theirs(family)
    recognizer = Recognizer(model, tokenizer, Search(prompt=prompt, hotwords=["Zoë", " ", "New York"]))
    read = tokens_read(model, lambda: recognizer.transcribe(CLIPS[2], sample_rate=16_000))
    expected = plain.request(CLIPS[2], text)["input_ids"][0]
    assert read[0] == expected[expected != plain.network.config.audio_token_id].tolist()
    assert recognizer.search.beam == 1


def test_the_callers_prompt_overrules_the_rows_which_overrules_the_models(hub):
    model, _ = build(hub(QWEN), prompt="model")
    assert model.prompt_text(None) == model.prompt_text(" ") == "model"
    assert model.prompt_text("row", Search()) == "row"
    assert model.prompt_text("row", Search(prompt="caller")) == "caller"


@pytest.fixture(scope="module")
def taught(hub):
    """A Qwen that has learned two clips by heart, one of them in a language that it lacked."""
    model, tokenizer = build(hub(QWEN), {"frozen": True})
    batch = batch_of(tokenizer, CLIPS[1:], ["set a timer", "turn on"], languages=["fr", "cy"])
    model.observe(SpeechFacts([], 4, languages=["fr", "cy"]))
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(60):
        optimizer.zero_grad()
        model(batch).sum.backward()
        optimizer.step()
    return model, tokenizer


def test_qwen_names_the_language_that_it_hears_and_keeps_that_out_of_the_text(taught):
    model, tokenizer = taught
    found = [(each.language, tokenizer.decode(each.tokens), each.flags) for each in search(model, CLIPS[1:])]
    assert found == [("fr", "set a timer", ()), ("cy", "turn on", ())]
    assert model.languages_of(inputs_of(CLIPS[1:]), model.complete(Search())) == ["fr", "cy"]
    assert [each.language for each in search(model, CLIPS[1:], ["de", None])] == ["de", "cy"]
    assert [each.language for each in search(model, CLIPS[1:], ["de", "de"], language="auto")] == ["fr", "cy"]
    assert model.learned_settings() == {"trained_language": None, "added_languages": ["cy"]}


def test_either_of_qwens_end_tokens_ends_a_text(hub, theirs):
    model, _ = build(hub(QWEN))
    first = search(model, CLIPS[1:2], ["en"])[0].tokens[0]
    weight = model.llm.network.lm_head.weight
    model.llm.network.lm_head.weight = torch.nn.Parameter(weight.detach().clone())
    for end in theirs(QWEN).network.generation_config.eos_token_id:
        model.llm.network.lm_head.weight.data.copy_(weight)[end] = 2 * weight[first].detach()
        assert search(model, CLIPS[1:2], ["en"])[0].tokens == ()


@pytest.mark.parametrize(
    ("given", "code"),
    [("Mandarin Chinese", "zh"), ("yue", "yue"), ("tl", "fil"), ("pt_BR", "pt"), ("EN", "en")],
)
def test_a_language_is_known_by_any_code_or_name(short, given, code):
    assert search(short(QWEN)[0], CLIPS[1:2], language=given)[0].language == code


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (QWEN, {"language": "cy"}, "has no language 'cy'. Choose from: ar, cs"),
        (QWEN, {"language": "<asr_text>"}, "There is no language"),
        (GRANITE, {"language": "en"}, "'language' means nothing to this model"),
        (GRANITE, {"hotwords": ["a"], "hotword_weight": 2}, "hotword_weight"),
        (GRANITE, {"prompt": "~" * 700}, "leaves no room for the speech"),
        (QWEN, {"prompt": "~" * 590}, "Shorten the prompt"),
    ],
)
def test_an_option_that_cannot_be_met_is_refused(short, family, options, message):
    with pytest.raises(harken.HarkenError, match=message):
        search(short(family)[0], CLIPS[:1], **options)


@both_families
def test_what_exceeds_the_context_is_rejected_and_never_cut(hub, family):
    model, tokenizer = build(hub(family))
    most = max(count for count in range(640) if not model.reject_reason(len(CLIPS[0]), [5] * count))
    assert model.reject_reason(len(CLIPS[0]), [5] * (most + 1)).reason == "beyond_context"
    assert model.reject_reason(70 * 16_000, []).reason == "beyond_context"
    assert model.reject_reason(0, []).reason == "too_short"
    assert model(batch_of(tokenizer, CLIPS[:1], ["~" * most], languages=["en"])).count > most
    with pytest.raises(harken.HarkenError, match=r"utterance 'utt-0' takes .* Shorten the prompt"):
        model(batch_of(tokenizer, CLIPS[:1], ["~" * most], prompts=["~" * 99]))
    assert 10 < model.max_samples / 16_000 < 20


@both_families
def test_a_model_that_never_ends_is_capped_by_duration_and_flagged(hub, family):
    model, _ = build(hub(family))
    model.observe(SpeechFacts([], top_token_rate=6, languages=["en"]))
    model.llm.network.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(5), 99))
    found = search(model, [babble(1), babble(2)])
    assert [(len(each.tokens), each.flags) for each in found] == [
        (n, ("capped", "looping")) for n in (38, 68)
    ]


@both_families
def test_evaluation_of_batches_of_two_widths_keeps_no_logits_or_caches(hub, family):
    (model, tokenizer), made = build(hub(family)), []
    model.cap.tokens_per_second.fill_(0)
    network = model.llm.network
    network.lm_head.register_forward_hook(lambda *call: made.append(weakref.ref(call[2])))
    network.model.register_forward_hook(lambda *call: made.append(weakref.ref(call[2].cache)))
    extra = len(model.request(torch.zeros(0), model.prompt_text(None)))
    samples = np.arange(0, 20 * 16_000, 160)
    positions = model.encoder.projected_lengths(model.encoder.output_lengths(torch.from_numpy(samples)))
    clips = [babble(20)[: samples[(positions + extra >= width).int().argmax()]] for width in (229, 211)]
    results = Recognizer(model, tokenizer).transcribe(clips, sample_rate=16_000, batch_seconds=1)
    gc.collect()
    assert len(results) == 2
    assert made
    assert not any(thing() is not None for thing in made)


@both_families
@pytest.mark.parametrize("lora", [True, False])
def test_all_that_trains_gets_a_gradient_with_checkpointing(hub, family, lora):
    settings = {"lora": lora, "checkpointing": True}
    model, tokenizer = build(hub(family), settings, **settings)
    statistics = {name: value.clone() for name, value in model.named_buffers()}
    model.train()(batch_of(tokenizer, CLIPS, TEXTS, seeds=[1, 2, 3])).sum.backward()
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained == {name for name, weight in model.named_parameters() if weight.grad is not None}
    assert {name.partition(".")[0] for name in trained} == {"encoder", "projector", "llm"}
    assert all("lora_" in name or name.startswith("projector") for name in trained) == lora
    torch.testing.assert_close(dict(model.named_buffers()), statistics, rtol=0, atol=0)


def changed(folder, file, **values):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | values))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "chat_template.jinja").unlink(), "has no chat template"),
        (
            lambda folder: (folder / "chat_template.jinja").write_text("Hello"),
            "has no one place for the speech",
        ),
        (lambda folder: changed(folder, "config.json", audio_token_id=7), "does not belong with its weights"),
        (lambda folder: changed(folder, "config.json", thinker_config={}), "such as Qwen/Qwen3-ASR-1.7B-hf"),
        (
            lambda folder: changed(folder, "config.json", architectures=["Qwen3ASRForTokenClassification"]),
            "is a forced aligner",
        ),
    ],
)
def test_a_folder_that_would_write_nonsense_is_refused(hub, tmp_path, damage, message):
    damage(folder := shutil.copytree(hub(QWEN), tmp_path / "model"))
    with pytest.raises(harken.HarkenError, match=message):
        harken.load(folder)


def test_granite_without_its_adapter_gets_a_warning(hub, tmp_path, caplog):
    shutil.copytree(hub(GRANITE), tmp_path / "model", ignore=shutil.ignore_patterns("adapter*"))
    harken.load(tmp_path / "model")
    assert "has a LoRA adapter, and there is none" in caplog.text
