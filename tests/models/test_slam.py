import gc
import itertools
import weakref

import pytest
import torch
from small import babble
from tiny_hub import batch_of, build

from harken.decoding.beam import beam_search
from harken.decoding.search import Search
from harken.errors import HarkenError
from harken.inference.recognizer import Recognizer
from harken.models import SpeechFacts
from harken.nn import losses
from harken.nn.projectors import PROJECTORS
from harken.sequences import Padded
from harken.testing import check_projector, random_inputs

both_llms = pytest.mark.parametrize("llm", ["gpt2", "llama"])
TEXTS = ["turn the light on", "", "one <|endoftext|> two"]


def slam(hub, llm="llama", llm_settings=None, **settings):
    parts = {
        "llm": {"source": hub(llm)} | (llm_settings or {}),
        "projector": {"kind": "stack", "hidden_dim": 8},
    }
    return build({"source": hub("wav2vec2"), "frozen": True}, {"kind": "slam"} | parts | settings)


def embeddings_of(model, clip):
    """One clip's prompt, put together without the model's own splice."""
    table = model.llm.network.get_input_embeddings()(torch.arange(model.llm.num_tokens))
    frames = model.encoder(Padded.from_rows([clip])).data[0]
    stacked = frames[: len(frames) // 5 * 5].reshape(len(frames) // 5, -1)
    audio = model.projector.output(model.projector.input(stacked).relu())
    audio = audio / audio.norm(dim=-1, keepdim=True) * model.frame_norm
    return torch.cat([table[list(model.prompt.before)], audio, table[list(model.prompt.after)]])


@both_llms
@pytest.mark.parametrize("chunk", [2**25, 1000], ids=["whole", "in chunks"])
def test_loss_and_gradient_equal_plain_transformers_with_one_end_a_row(hub, llm, chunk, monkeypatch):
    monkeypatch.setattr(losses, "_LOGITS_AT_A_TIME", chunk)
    model, tokenizer = slam(hub, llm)
    batch, network = batch_of(model, tokenizer, [16000, 9000, 30000], TEXTS), model.llm.network
    assert model.prompt.end not in batch.targets.pack().data
    expected, count = 0, 0
    for clip, text in zip(batch.inputs.rows(), batch.targets.rows(), strict=True):
        prompt, answer = embeddings_of(model, clip), torch.tensor([*text, model.prompt.end])
        row = torch.cat([prompt, network.get_input_embeddings()(answer)])
        labels = torch.cat([torch.full((len(prompt),), -100), answer])
        expected += network(inputs_embeds=row[None], labels=labels[None]).loss * len(answer)
        count += len(answer)
    loss = model(batch)
    assert loss.count == count
    weights = list(model.projector.parameters())
    torch.testing.assert_close(loss.sum, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss.sum, weights), torch.autograd.grad(expected, weights), atol=1e-3, rtol=1e-3
    )


@both_llms
@torch.no_grad()
def test_a_batch_of_unequal_clips_writes_what_transformers_writes_for_each(hub, llm):
    model, _ = slam(hub, llm)
    inputs, end = random_inputs(model.encoder, [9000, 30000, 16000]), model.prompt.end
    for clip, found in zip(inputs.rows(), model.decode(inputs), strict=True):
        plain = model.llm.network.generate(
            inputs_embeds=embeddings_of(model, clip)[None], max_new_tokens=len(found.tokens), pad_token_id=end
        )
        assert found.tokens == tuple(plain[0].tolist())
    alone = [model.decode(Padded.from_rows([clip]), Search(beam=3))[0] for clip in inputs.rows()]
    assert [found.tokens for found in model.decode(inputs, Search(beam=3))] == [
        found.tokens for found in alone
    ]


@torch.no_grad()
def test_a_model_that_never_ends_is_capped_by_duration_and_flagged(hub, monkeypatch):
    model, _ = slam(hub)
    model.observe(SpeechFacts([5], top_token_rate=6.0))
    monkeypatch.setattr(
        model.llm, "logits", lambda states: 9.0 * (torch.arange(292) == 5).expand(len(states), -1)
    )
    short, long, empty = model.decode(random_inputs(model.encoder, [8000, 32000, 100]))
    assert (len(short.tokens), short.flags) == (13, ("capped",))
    assert (len(long.tokens), long.flags) == (26, ("capped", "looping"))
    assert (empty.tokens, empty.flags) == ((), ())


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_that_ends_in_a_space_loses_and_doubles_nothing(hub, chat):
    import transformers

    model, tokenizer = slam(hub, prompt={"template": "Hear {audio} and say: ", "chat": chat})
    tokens = [*model.prompt.before, *model.prompt.after, *tokenizer.encode("one two"), model.prompt.end]
    text = transformers.AutoTokenizer.from_pretrained(hub("llama")).decode(tokens)
    middle = "user: Hear  and say: <|endoftext|>assistant:" if chat else "Hear  and say:"
    assert text == f"<|start|>{middle} one two<|endoftext|>"


def test_audio_prompt_and_text_are_held_against_the_context(hub):
    model, tokenizer = slam(hub, "gpt2")
    room = 128 - len(model.prompt.before) - len(model.prompt.after) - 49 // 5
    assert model.reject_reason(16000, [7] * room) is None
    assert model.reject_reason(16000, [7] * (room + 1)).reason == "beyond_context"
    batch = batch_of(model, tokenizer, [16000], ["~" * (room - 1)])
    assert batch.targets.lengths == room
    assert model(batch).sum.isfinite()


def test_a_clip_beyond_the_context_is_decoded_whole_in_pieces(hub):
    model, tokenizer = slam(hub, "gpt2")
    heard = []
    model.encoder.register_forward_pre_hook(lambda _, given: heard.extend(given[0].lengths.tolist()))
    Recognizer(model, tokenizer).transcribe(babble(20), sample_rate=16000)
    assert (sum(heard), len(heard) > 2) == (20 * 16000, True)


def test_evaluating_batches_of_different_widths_keeps_no_tensor(hub):
    model, tokenizer = slam(hub)
    made = []
    for layer in (model.llm.network.lm_head, model.llm.network.model.norm):
        layer.register_forward_hook(lambda module, given, output: made.append(weakref.ref(output)))
    extra = len(model.prompt.before) + len(model.prompt.after)
    clips = [babble(23)[: (width - extra) * 1600 + 400] for width in (229, 211)]
    model.cap.tokens_per_second.fill_(0)
    results = Recognizer(model, tokenizer).transcribe(clips, sample_rate=16000, batch_seconds=1)
    gc.collect()
    assert len(results) == 2
    assert made
    assert not any(tensor() is not None for tensor in made)


@both_llms
def test_lora_with_checkpointing_trains_and_frozen_parts_stay_in_eval(hub, llm):
    model, tokenizer = slam(hub, llm, {"lora": {"rank": 2}, "checkpointing": True})
    model.train()(batch_of(model, tokenizer, [16000, 9000], TEXTS[:2])).sum.backward()
    with_gradient = {name for name, weight in model.named_parameters() if weight.grad is not None}
    assert with_gradient == {
        n for n, _ in model.named_parameters() if "lora_" in n or n.startswith("projector")
    }
    assert (model.encoder.training, model.projector.training, model.llm.training) == (False, True, True)
    assert not slam(hub, llm)[0].train().llm.training


def test_the_first_stage_learns_without_running_the_llm(hub):
    model, tokenizer = slam(hub)
    batch = batch_of(
        model, tokenizer, [30000, 16000, 2000], ["turn the light on", "one two", "one two three"]
    )
    model.observe(SpeechFacts(batch.targets.pack().data.unique().tolist(), 4.0))
    model.in_first_stage, model.llm.network.model.layers = True, None
    optimizer, losses = torch.optim.Adam(model.projector.parameters(), 0.02), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(model(batch))
        losses[-1].sum.backward()
        optimizer.step()
    assert losses[0].count == batch.targets.lengths[:2].sum()  # The third row has too few frames.
    assert losses[-1].sum < losses[0].sum / 2


@pytest.mark.parametrize("kind", PROJECTORS.kinds())
def test_every_projector_predicts_its_lengths_and_sees_no_padding(kind):
    check_projector(PROJECTORS.validate({"kind": kind}).build(6, 4), 6, 4, lengths=range(14))


@pytest.mark.parametrize("window", [None, 3])
def test_a_q_former_gives_its_queries_for_each_window_or_for_the_clip(window):
    settings = {"window": window, "num_queries": 2, "hidden_dim": 8, "num_heads": 2}
    projector = PROJECTORS.validate({"kind": "qformer"} | settings).build(6, 4)
    check_projector(projector, 6, 4, lengths=range(8))
    assert projector.output_lengths(torch.tensor([0, 1, 7])).tolist() == [0, 2, 6 if window else 2]


@pytest.mark.parametrize(
    ("projector", "positions"), [({"kind": "linear"}, 9), ({"kind": "qformer", "hidden_dim": 8}, 12)]
)
@torch.no_grad()
def test_the_splice_and_the_context_follow_the_projectors_own_lengths(hub, projector, positions):
    model, tokenizer = slam(hub, "gpt2", projector=projector)
    room = 128 - len(model.prompt.before) - len(model.prompt.after) - positions  # Of 49 frames.
    assert model.reject_reason(16000, [7] * (room + 1)).reason == "beyond_context"
    assert model(batch_of(model, tokenizer, [16000], ["~" * (room - 1)])).count == room + 1
    inputs = random_inputs(model.encoder, [16000, 7000])
    alone = [model.decode(inputs.select([row]))[0].tokens for row in range(2)]
    assert [found.tokens for found in model.decode(inputs)] == alone


def test_a_linear_projector_is_one_product_of_the_stacked_frames():
    projector, frames = PROJECTORS.validate({"kind": "linear", "factor": 2}).build(3, 4), torch.randn(5, 3)
    weight, bias = projector.parameters()
    (found,) = projector(Padded.from_rows([frames])).rows()
    torch.testing.assert_close(found, frames[:4].reshape(2, 6) @ weight.T + bias)


def test_parts_that_cannot_work_are_refused(hub):
    with pytest.raises(HarkenError, match="encoder-decoder model"):
        slam(hub, "whisper")
    with pytest.raises(HarkenError, match="no chat template"):
        slam(hub, "gpt2", prompt={"chat": True})
    with pytest.raises(HarkenError, match="must name linear layers"):
        slam(hub, "gpt2", {"lora": {"targets": ["q_proj"]}})


def test_ctc_weight_adds_the_first_stages_loss_to_the_main_one(hub):
    model, tokenizer = slam(hub, ctc_weight=0.3)
    batch = batch_of(model, tokenizer, [30000, 9000], ["one", ""])
    both = model(batch)
    model.in_first_stage = True
    assert model(batch).sum > 0
    torch.testing.assert_close(both.sum, both.parts["cross_entropy"] + 0.3 * model(batch).sum)


@pytest.mark.parametrize("chat", [False, True])
@torch.no_grad()
def test_a_prompt_is_read_before_the_template_and_as_plain_text(hub, chat):
    import transformers

    model, _ = slam(hub, prompt={"chat": chat})
    names, inputs = (
        transformers.AutoTokenizer.from_pretrained(hub("llama")),
        random_inputs(model.encoder, [9000]),
    )
    embedded = []
    model.llm.network.get_input_embeddings().register_forward_pre_hook(lambda _, ids: embedded.append(ids[0]))
    model.decode(inputs, Search(prompt="one <|endoftext|>"))
    assert names.decode(embedded[0]) == f"<|start|>{'user: ' if chat else ''}one <|endoftext|>\nSpeech:"
    assert model.prompt.end not in embedded[0]
    with pytest.raises(HarkenError, match="leaves no room"):
        model.decode(inputs, Search(prompt="~" * 3000))


@torch.no_grad()
def test_rows_with_different_prompts_are_searched_together_as_each_is_alone(hub):
    model, _ = slam(hub)
    inputs, prompts = random_inputs(model.encoder, [9000, 16000, 12000]), ["one two three", None, "a timer"]
    together = model.search_with_prompts(inputs, model.complete(Search()), [None] * 3, prompts)
    alone = [model.decode(inputs.select([row]), Search(prompt=prompts[row]))[0] for row in range(3)]
    assert [found[0].tokens for found in together] == [found.tokens for found in alone]
    assert together[0][0].score == pytest.approx(alone[0].score, abs=1e-4)
    assert together[0][0].score != pytest.approx(model.decode(inputs)[0].score, abs=1e-4)


@torch.no_grad()
def test_a_rows_prompt_is_trained_on_as_it_is_decoded(hub):
    model, tokenizer = slam(hub)
    batch = batch_of(model, tokenizer, [9000], [""], prompts=["one <|endoftext|>"])
    search = model.complete(Search(prompt=batch.prompts[0]))
    scorer = model.outputs(batch.inputs, search, [None])["decoder"].start_scorer()
    torch.testing.assert_close(model(batch).sum, -scorer.log_probs()[0, 0, model.prompt.end])


def test_a_rows_prompt_is_held_against_the_context(hub):
    model, _ = slam(hub, "gpt2")
    room = 128 - len(model.prompt.before) - len(model.prompt.after) - 49 // 5 - 7
    model.require_prompt("~" * (room - 1), 16000, 7)  # A line break follows it.
    with pytest.raises(HarkenError, match=f"has {room + 1} tokens, .* room for {room}"):
        model.require_prompt("~" * room, 16000, 7)


def test_training_draws_templates_and_hot_words_by_each_rows_seed(hub):
    settings = {"other_templates": ["Hear {audio} Text:"], "hotwords": {"share": 0.5, "most": 4}}
    model, tokenizer = slam(hub, prompt=settings)
    model.observe(SpeechFacts([5], 4.0, texts=["the " * 50 + "timer light minutes set turn"]))
    drawn, around = [], model.prompter.around
    model.prompter.around = lambda context: drawn.append(context) or around(context)
    batch = batch_of(model, tokenizer, [2000] * 24, ["the timer"] * 24, seeds=range(24))
    model.train()(batch)
    lists = [[word.lower() for word in context.hotwords] for context in drawn if context.hotwords]
    assert {context.template for context in drawn} == {0, 1}
    assert 6 <= len(lists) <= 18
    assert sum("timer" in words for words in lists) > len(lists) / 2
    assert {word for words in lists for word in words} == {"timer", "light", "minutes", "set", "turn"}
    assert max(map(len, lists)) <= 4
    model(batch_of(model, tokenizer, [2000], ["the timer"], seeds=[0]))
    assert drawn[-1] == drawn[0]
    model.eval()(batch)
    assert set(drawn[-24:]) == {(None, (), 0)}


@torch.no_grad()
def test_hot_words_are_listed_as_plain_text_by_a_model_that_learned_them(hub):
    model, tokenizer = slam(hub, prompt={"hotwords": {"share": 0.5}})
    inputs, embedded = random_inputs(model.encoder, [9000]), []
    model.llm.network.get_input_embeddings().register_forward_pre_hook(lambda _, ids: embedded.append(ids[0]))
    search = model.complete(Search(hotwords=("timer", "<|endoftext|>")))
    model.search(inputs, search, [None])
    assert search.beam == 1
    assert tokenizer.decode(embedded[0].tolist()) == "Words: timer, <|endoftext|> Speech:"
    with pytest.raises(HarkenError, match="'hotwords' means nothing"):
        slam(hub)[0].complete(Search(hotwords=("timer",)))


@torch.no_grad()
def test_a_repetition_penalty_writes_what_transformers_writes_with_it(hub):
    import transformers

    model, _ = slam(hub)
    inputs, end = random_inputs(model.encoder, [16000]), model.prompt.end
    (found,) = model.decode(inputs, Search(repetition_penalty=1.3))
    # Its beam search penalises log-probabilities, and its greedy search would penalise logits.
    steps = transformers.LogitNormalization(), transformers.RepetitionPenaltyLogitsProcessor(1.3)
    plain = model.llm.network.generate(
        inputs_embeds=embeddings_of(model, inputs.rows()[0])[None],
        max_new_tokens=len(found.tokens),
        pad_token_id=end,
        logits_processor=[lambda ids, scores: steps[1](ids, steps[0](ids, scores))],
    )
    assert found.tokens == tuple(plain[0].tolist())
    assert found.tokens != model.decode(inputs)[0].tokens


@pytest.mark.parametrize("penalty", [-1.0, 0.0, 0.5, 3.0])
def test_a_length_penalty_finds_the_best_text_by_brute_force(penalty):
    table = torch.randn(4, 3, generator=torch.Generator().manual_seed(1)).log_softmax(-1)

    class ByPosition:
        step, width = 0, 1

        def log_probs(self):
            return table[self.step].expand(1, self.width, -1).clone()

        def advance(self, choice):
            self.step, self.width = self.step + 1, choice.tokens.shape[1]

    def score(text):
        return float(table[range(len(text) + 1), [*text, 2]].sum()) / (len(text) + 1) ** penalty

    best = max((text for size in range(4) for text in itertools.product((0, 1), repeat=size)), key=score)
    ((found,),) = beam_search(ByPosition(), [3], end=2, beam=30, length_penalty=penalty)
    assert found.tokens == best
    assert found.score == pytest.approx(score(best))


def test_a_template_with_a_field_that_nothing_fills_is_refused(hub):
    with pytest.raises(HarkenError, match=r"and not \{prompt\}"):
        slam(hub, prompt={"template": "{prompt} {audio} Text:"})


@torch.no_grad()
def test_gemma_gets_each_tokens_own_embeddings_for_its_layers(hub):
    model, tokenizer = slam(hub, "gemma4")
    batch, network = batch_of(model, tokenizer, [16000, 9000], TEXTS[:2]), model.llm.network
    found, prompt = model.decode(batch.inputs)[1], embeddings_of(model, batch.inputs.rows()[1])
    pads = [0] * (len(prompt) - len(model.prompt.before) - len(model.prompt.after))
    ids = torch.tensor([[*model.prompt.before, *pads, *model.prompt.after, *found.tokens]])
    row = torch.cat([prompt, network.get_input_embeddings()(ids[0, len(prompt) :])])
    per_layer = network.model.language_model.get_per_layer_inputs(ids, None)
    logits = network(inputs_embeds=row[None], per_layer_inputs=per_layer).logits[0, len(prompt) - 1 :]
    assert tuple(logits[:-1].argmax(-1).tolist()) == found.tokens
    batch.inputs, batch.targets, batch.ids = batch.inputs.select([1]), batch.targets.select([1]), ["empty"]
    torch.testing.assert_close(model(batch).sum, -logits[0].log_softmax(-1)[model.prompt.end])
