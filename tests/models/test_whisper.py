import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from small import babble, demo_rows, write_jsonl
from tiny_hub import batch_of, build

import harken
from harken.decoding.search import Search
from harken.errors import HarkenError
from harken.models import SpeechFacts
from harken.models.whisper_decoder import StartTokens
from harken.sequences import Padded
from harken.testing import random_inputs
from harken.text.tokenizers import PretrainedTokenizer


def whisper(hub, window="full", **settings):
    return build(
        {"source": hub("whisper"), "window": window}, {"kind": "whisper", "language": "en"} | settings
    )


def plain(hub):
    extractor = hf.AutoFeatureExtractor.from_pretrained(hub("whisper"))

    def features(clip):
        return extractor(clip.numpy(), sampling_rate=16000, return_tensors="pt").input_features

    return hf.WhisperForConditionalGeneration.from_pretrained(hub("whisper")), features


@torch.no_grad()
def test_the_loss_has_each_start_token_once_and_one_end_a_row(hub):
    model, tokenizer = whisper(hub)
    network, features = plain(hub)
    names = hf.AutoTokenizer.from_pretrained(hub("whisper"))
    texts, languages = ["turn the light on", ""], [None, "French"]
    batch, expected, count = batch_of(model, tokenizer, [16000, 7000], texts, languages=languages), 0, 0
    for clip, text, code in zip(batch.inputs.rows(), [" turn the light on", ""], ["en", "fr"], strict=True):
        start = f"<|startoftranscript|><|{code}|><|transcribe|><|notimestamps|>"
        tokens = torch.tensor(names.encode(f"{start}{text}<|endoftext|>"))
        logits = network(features(clip), decoder_input_ids=tokens[None, :-1]).logits[0]
        expected += torch.nn.functional.cross_entropy(logits[3:], tokens[4:], reduction="sum")
        count += len(tokens) - 4
    loss = model(batch)
    assert (float(loss.sum), loss.count) == (pytest.approx(float(expected), rel=1e-4), count)


@pytest.mark.parametrize("language", ["de", None], ids=["given", "detected"])
@torch.no_grad()
def test_a_batch_writes_what_transformers_writes_for_each_clip(hub, language):
    model, _ = whisper(hub, language=None)
    network, features = plain(hub)
    inputs = random_inputs(model.encoder, [9000, 20000])
    for clip, found in zip(inputs.rows(), model.decode(inputs, Search(language=language)), strict=True):
        expected = network.generate(
            features(clip), language=language, task="transcribe", max_new_tokens=len(found.tokens)
        )
        assert found.tokens == tuple(expected[0].tolist())


@pytest.mark.parametrize("window", ["full", "true_length"])
@torch.no_grad()
def test_beam_search_is_the_same_in_a_batch_and_scores_as_training_does(hub, window):
    model, tokenizer = whisper(hub, window)
    inputs, search = random_inputs(model.encoder, [9000, 0, 20000, 3000]), Search(beam=3)
    together = model.decode(inputs, search)
    alone = [model.decode(Padded.from_rows([clip]), search)[0] for clip in inputs.rows()]
    assert [found.tokens for found in together] == [found.tokens for found in alone]
    batch = batch_of(model, tokenizer, [9000], [""])
    batch.inputs, batch.targets = inputs.select([0]), Padded.from_rows([torch.tensor(together[0].tokens)])
    loss = model(batch)
    assert together[0].score == pytest.approx(-float(loss.sum) / loss.count, rel=1e-3)


def test_what_is_too_long_is_rejected_and_what_just_fits_trains(hub):
    model, tokenizer = whisper(hub)
    assert model.reject_reason(16000, [7] * 445).reason == "text_too_long"
    assert model.reject_reason(16000, [model.starts.start]).reason == "unknown_token"
    assert model.reject_reason(30 * 16000 + 1, [7]).reason == "too_long"
    assert model.reject_reason(30 * 16000, [7] * 444) is None
    batch = batch_of(model, tokenizer, [30 * 16000], ["~" * 443])
    assert batch.targets.lengths == 444
    assert model(batch).sum.isfinite()


def test_an_id_outside_the_text_tokens_names_its_utterance(hub):
    model, tokenizer = whisper(hub)
    batch = batch_of(model, tokenizer, [4000, 4000], ["on", "off"])
    batch.targets.data[1, 0] = 10_000
    with pytest.raises(HarkenError, match="'utt-1' has the token id 10000"):
        model(batch)


@torch.no_grad()
@pytest.mark.parametrize(("rate", "cap"), [(4.0, 53), (16.0, 56)])
def test_noise_is_capped_by_the_faster_of_the_corpus_and_the_untouched_model(hub, rate, cap):
    model, _ = whisper(hub)
    model.observe(SpeechFacts([1], top_token_rate=rate))
    model.banned[model.starts.start - 1] = False
    (found,) = model.decode(random_inputs(model.encoder, [32000]))
    assert (len(found.tokens), "capped" in found.flags) == (cap, True)
    assert model.banned[:3].tolist() == [False, False, True]  # The training text lifts a ban.


def test_a_language_that_whisper_lacks_needs_an_explicit_stand_in(hub):
    model, _ = whisper(hub, language=None)
    with pytest.raises(HarkenError, match=r"no language 'gsw'.*stand_in_language"):
        model.require_languages(["de-CH", "gsw"])
    with pytest.raises(HarkenError, match=r"model\.language=CODE"):
        model.require_languages([None])
    starts = whisper(hub, stand_in_language="de")[0].starts
    assert (
        starts.build("gsw", "transcribe")
        == starts.build("de", "transcribe")
        != starts.build("fr", "transcribe")
    )


@torch.no_grad()
def test_a_prompt_is_read_as_transformers_reads_previous_text(hub):
    model, _ = whisper(hub)
    network, features = plain(hub)
    prompt = hf.AutoTokenizer.from_pretrained(hub("whisper")).encode("<|startofprev|> set a timer")
    inputs = random_inputs(model.encoder, [9000, 20000])
    found = model.decode(inputs, Search(prompt="set a timer"))[0]
    options = {"language": "en", "prompt_ids": torch.tensor(prompt), "max_new_tokens": len(found.tokens)}
    assert found.tokens == tuple(network.generate(features(inputs.rows()[0]), **options)[0].tolist())
    assert found.tokens != model.decode(inputs)[0].tokens
    with pytest.raises(HarkenError, match="Whisper takes 223"):
        model.complete(Search(prompt="~" * 223))


def test_a_prompt_never_becomes_a_control_token(hub):
    names = hf.AutoTokenizer.from_pretrained(hub("whisper"))
    names.add_tokens(["<|0.00|>"])  # As in Whisper, it is not marked as special.
    text = "a <|0.00|> b <|endoftext|>"
    tokens = PretrainedTokenizer(names.backend_tokenizer.to_str()).encode_plainly(text)
    assert max(tokens) < names.eos_token_id
    assert names.decode(tokens) == text


@pytest.mark.parametrize(
    ("name", "code"),
    {
        "jv": "jw",
        "fil": "tl",
        "nb-NO": "no",
        "cmn_hans_cn": "zh",
        "Mandarin Chinese": "zh",
        "deu": "de",
        "Deutsch": "de",
        "iw": "he",
        "gsw": None,
        "bs": None,
        "17": None,
        "und": None,
        "Frnch": None,
    }.items(),
)
def test_a_language_is_known_by_any_standard_code_or_name_and_never_by_a_neighbours(name, code):
    codes = dict.fromkeys(["jw", "tl", "fi", "no", "nn", "zh", "de", "he", "hr", "en"], 0)
    config = SimpleNamespace(
        decoder_start_token_id=0, no_timestamps_token_id=0, lang_to_id=codes, task_to_id={}
    )
    assert StartTokens(config, "whisper", None).known(name) == code


def test_a_model_trained_in_one_language_decodes_bare_clips_in_it(train_family, tmp_path):
    names = ["fr", "French", "fr-CA"]
    write_jsonl(
        tmp_path / "train.jsonl", [row | {"language": names[n % 3]} for n, row in enumerate(demo_rows(6))]
    )
    outcome = train_family("finetune_whisper", "model.language=null", "trainer.max_steps=1")
    assert outcome.status == 0, outcome.err
    recognizer = harken.load(tmp_path / "run")
    assert recognizer.model.default_language == "fr"
    assert recognizer.transcribe(babble(1), sample_rate=16000)[0].language == "fr"
    recognizer.model.observe(SpeechFacts([1], 4.0, languages=["fr", "de"]))
    assert recognizer.model.default_language is None


def test_a_language_that_an_older_config_forces_is_the_models(hub, tmp_path):
    folder = shutil.copytree(hub("whisper"), tmp_path / "whisper")
    config = hf.GenerationConfig.from_pretrained(folder)
    config.forced_decoder_ids = [[1, config.lang_to_id["<|fr|>"]], [2, config.task_to_id["translate"]]]
    config.save_pretrained(folder)
    spec = harken.load(folder).model.spec
    assert (spec.language, spec.task) == ("fr", "translate")


def test_hot_words_follow_the_prompt_and_need_no_beam(hub):
    recognizer = harken.load(hub("whisper"), language="en")
    hot = recognizer.with_options(prompt="a timer", hotwords=["one", " ", "two"])
    assert hot.search.beam == 1
    expected = recognizer.transcribe(babble(1), sample_rate=16000, prompt="a timer one, two.")
    assert hot.transcribe(babble(1), sample_rate=16000) == expected
    with pytest.raises(HarkenError, match="The hot words and the prompt have"):
        recognizer.with_options(hotwords=["light"] * 200)


def test_a_rows_long_prompt_loses_its_start_with_a_warning(hub, caplog):
    recognizer = harken.load(hub("whisper"), language="en")
    first, second = recognizer.stream([babble(1)] * 2, 120, None, ["on" + "~" * 300, "off" + "~" * 400])
    assert first == second
    assert caplog.text.count("only the last 223 tokens") == 1


def test_an_unsure_text_is_dropped_only_where_whisper_hears_no_speech(hub):
    recognizer = harken.load(hub("whisper"), language="en")
    model, logits = recognizer.model, torch.zeros(1, len(recognizer.model.banned))
    model._no_speech, model._after_start = 7, lambda _: logits
    assert recognizer.transcribe(babble(1), sample_rate=16000)[0].text
    logits[0, 7] = 20
    assert recognizer.transcribe(babble(1), sample_rate=16000)[0].text == ""
    assert recognizer.transcribe(babble(1), sample_rate=16000, length_penalty=3)[0].text == ""
