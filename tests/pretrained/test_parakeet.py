"""Parakeet on Harken's Conformer, against plain transformers on small random models."""

import json
import shutil
from contextlib import nullcontext
from functools import cache

import pytest
import soundfile
import torch
import transformers as hf
from small import babble, write_jsonl
from tiny_hub import batch_of, build
from torch._dynamo.testing import CompileCounterWithBackend
from torch.multiprocessing.reductions import StorageWeakRef

import harken
from harken.decoding.search import Search
from harken.encoders.acceleration import candidates
from harken.encoders.cache import FrameCache
from harken.errors import HarkenError
from harken.models import SpeechFacts
from harken.models.ctc import CtcSpec
from harken.models.pretrained_transducer import PretrainedTransducerSpec
from harken.nn import fast
from harken.nn.fast import compiling, shapes
from harken.pretrained import PretrainedEncoderSpec
from harken.pretrained.lora import merge_adapters
from harken.pretrained.parakeet import encoder as adapter
from harken.pretrained.parakeet.weights import give_weights
from harken.sequences import Padded
from harken.testing import check_encoder, random_inputs
from harken.text.tokenizers import TokenizerSpec

KINDS = ["parakeet", "parakeet-tdt", "parakeet-rnnt"]
TEXTS = ["turn on", "one"]


@cache
def plain(folder):
    return hf.AutoModel.from_pretrained(folder), hf.AutoProcessor.from_pretrained(folder)


def encoder_of(folder, **settings):
    return PretrainedEncoderSpec(source=str(folder), **settings).build().eval()


def ctc_model(hub, **settings):
    model, tokenizer = build({"source": hub("parakeet")} | settings, {"kind": "ctc"}, own_tokenizer=False)
    return model.train(), batch_of(model, tokenizer, [16000, 9000], TEXTS, seeds=[1, 2], keys="ab")


def gradients(model, batch):
    torch.manual_seed(0)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(trained, torch.autograd.grad(model(batch).sum, list(trained.values())), strict=True))


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("kind", KINDS[:2])
@torch.no_grad()
def test_each_row_of_a_batch_gets_the_frames_that_transformers_gives_it_alone(
    hub, monkeypatch, kind, kernels
):
    """With every remainder that subsampling can leave, and a row longer than the subsampler's pieces."""
    monkeypatch.setattr(fast.KERNELS, "on", kernels and fast.KERNELS.on)
    encoder, (network, processor) = encoder_of(hub(kind)), plain(hub(kind))
    inputs = random_inputs(encoder, [*range(1287, 2600, 160), 50_000])
    for clip, packed, padded in zip(
        inputs.rows(), encoder(inputs).rows(), encoder.forward_padded(inputs).rows(), strict=True
    ):
        output = network.encoder(**processor(clip.numpy(), sampling_rate=16000))
        expected = output.last_hidden_state[output.attention_mask.bool()]
        torch.testing.assert_close([packed, padded], [expected] * 2, atol=1e-4, rtol=1e-4)


def test_silence_and_clips_of_a_frame_or_none_give_finite_frames_in_any_batch(hub):
    encoder = encoder_of(hub("parakeet"))
    check_encoder(encoder, [0, 159, 160, 320, 5000])
    silence, speech = torch.zeros(7000), torch.from_numpy(babble(2))
    alone, beside = (encoder(Padded.from_rows(rows)).rows()[0] for rows in ([silence], [silence, speech]))
    torch.testing.assert_close(alone, beside, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_released_model_writes_the_text_of_transformers(hub, kind):
    (network, processor), clips = plain(hub(kind)), [babble(2), babble(1)]
    outputs = [network.generate(**processor(clip, sampling_rate=16000), max_new_tokens=999) for clip in clips]
    texts = [processor.batch_decode(getattr(x, "sequences", x), skip_special_tokens=True)[0] for x in outputs]
    found = harken.load(hub(kind)).transcribe(clips, sample_rate=16000, timestamps=True)
    assert [result.text.split() for result in found] == [text.split() for text in texts]
    assert all(result.words for result in found)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_released_model_is_evaluated_and_aligns_segments_that_can_be_read(hub, tmp_path, kind):
    """Its last frame reaches past the end of the recording."""
    soundfile.write(tmp_path / "a.wav", babble(3)[: 32000 + 170], 16000)
    (heard,) = harken.load(hub(kind)).transcribe(tmp_path / "a.wav")
    corpus = write_jsonl(tmp_path / "a.jsonl", [{"audio_filepath": "a.wav", "text": heard.text}])
    (aligned,) = harken.align(hub(kind), corpus, segments=tmp_path / "out.jsonl")
    assert [word.word for word in aligned.words] == heard.text.split()
    assert harken.evaluate(hub(kind), tmp_path / "out.jsonl").wer == 0


def test_fine_tuning_on_slow_speech_leaves_room_for_a_token_in_each_frame(hub):
    model = harken.load(hub("parakeet-tdt")).model
    model.observe(SpeechFacts([3], top_token_rate=1))
    assert model.cap(torch.tensor(30.0)) > 30 / model.encoder.frame_seconds


@pytest.mark.parametrize(
    ("settings", "weight"), [({}, 0.2), ({"search": {"beam": 4}}, 0.2), ({"search": {"lm_weight": 0.5}}, 0.5)]
)
def test_an_n_gram_model_weighs_less_beside_its_predictor_unless_told_otherwise(hub, settings, weight):
    spec, released = PretrainedTransducerSpec.parse(settings), harken.load(hub("parakeet-tdt"))
    stored = PretrainedTransducerSpec.parse(spec.model_dump(mode="json"))
    model = stored.build(released.model.encoder, released.tokenizer)
    assert model.complete(Search(lm="my.arpa")).lm_weight == weight


def test_its_text_is_split_as_its_own_tokenizer_splits_it(hub):
    tokenizer, own = harken.load(hub("parakeet-tdt")).tokenizer, plain(hub("parakeet-tdt"))[1].tokenizer
    text = "set the timer for three minutes don't quiz"
    pieces = [tokenizer.pieces[token].replace(" ", "\u2581") for token in tokenizer.encode(text)]
    assert pieces == own.tokenize(text)
    assert not [piece for piece in tokenizer.pieces if "<" in piece]


def test_the_loss_and_every_gradient_are_those_of_transformers(hub):
    released, (network, processor) = harken.load(hub("parakeet")), plain(hub("parakeet"))
    model = released.model.requires_grad_()
    batch = batch_of(model, released.tokenizer, [16000, 9000], TEXTS)
    network.config.ctc_loss_reduction = "sum"
    inputs = processor([clip.numpy() for clip in batch.inputs.rows()], TEXTS, sampling_rate=16000)
    expected = network(inputs.input_features, inputs.attention_mask, inputs.labels).loss
    (loss := model(batch).sum).backward()
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    for weight in model.parameters():
        weight.data = weight.grad
    give_weights(model.encoder.network, found := hf.ParakeetEncoder(network.encoder.config))
    wanted = torch.autograd.grad(expected, list(network.encoder.parameters()))
    torch.testing.assert_close(list(found.parameters()), list(wanted), rtol=1e-3, atol=1e-3)


def test_training_moves_no_statistic_of_batch_norm(hub):
    model, batch = ctc_model(hub)
    before = {name: value.clone() for name, value in model.named_buffers()}
    assert gradients(model, batch)["encoder.network.blocks.0.conv.norm.weight"].any()
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    released = plain(hub("parakeet"))[0].encoder.layers[0].conv.norm
    assert torch.equal(before["encoder.network.blocks.0.conv.norm.variance"], released.running_var)


@pytest.mark.parametrize("kernels", [True, False])
def test_what_is_recomputed_saves_memory_and_changes_no_gradient(hub, monkeypatch, kernels):
    """With dropout, whose masks must be drawn again."""
    monkeypatch.setattr(fast.KERNELS, "on", kernels and fast.KERNELS.on)
    model, batch = ctc_model(hub)
    found, outputs = gradients(model, batch), []
    hook = model.encoder.layers()[0].ffn1.activation.register_forward_hook(
        lambda layer, given, output: outputs.append(StorageWeakRef(output.untyped_storage()))
    )
    losses = [model(batch)]
    monkeypatch.setattr(adapter, "recomputing", nullcontext)
    losses.append(model(batch))
    hook.remove()
    assert [output.expired() for output in outputs] == [True, False]
    torch.testing.assert_close(gradients(model, batch), found, rtol=0, atol=0)
    torch.testing.assert_close(gradients(*ctc_model(hub, checkpointing=True)), found)


@pytest.mark.parametrize("lora", [False, True])
def test_top_layers_train_alone_and_the_lower_ones_run_once(hub, lora):
    model, batch = ctc_model(hub, top_layers=1, lora=lora)
    expected, calls = gradients(model, batch), []
    assert all(name.startswith(("head.", "encoder.network.blocks.1.")) for name in expected)
    assert any("lora_" in name for name in expected) == lora
    model.frame_cache = FrameCache(2**20)
    model.encoder.layers()[0].register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        torch.testing.assert_close(gradients(model, batch), expected, rtol=1e-3, atol=1e-3)
    assert len(calls) == len(batch.ids)


def test_another_family_trains_its_top_layers_too(hub):
    encoder = encoder_of(hub("hubert"), top_layers=1)
    trained = {weight for weight in encoder.parameters() if weight.requires_grad}
    assert trained == set(encoder.layers()[1].parameters())
    with pytest.raises(HarkenError, match=r"top_layers=3, but .* has 2 layers"):
        encoder_of(hub("hubert"), top_layers=3)


def test_adapters_act_on_packed_frames_as_in_peft_and_once_merged(hub):
    encoder = encoder_of(hub("parakeet"), lora={"rank": 2})
    trained = [torch.nn.init.normal_(w, std=0.05) for w in encoder.parameters() if w.requires_grad]
    inputs, direction = random_inputs(encoder, [9000, 4000]), torch.randn(16)
    outputs = [run(inputs).pack().data for run in (encoder, encoder.forward_padded)]
    found, expected = ([x, *torch.autograd.grad((x @ direction).sum(), trained)] for x in outputs)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    merge_adapters(encoder)
    torch.testing.assert_close(encoder(inputs).pack().data, outputs[0], rtol=1e-3, atol=1e-3)


def test_lora_finds_layers_by_their_last_two_names(hub):
    encoder = encoder_of(hub("parakeet"), lora={"targets": ["self_attn.input"]})
    adapted = {name.partition(".lora_")[0] for name, w in encoder.named_parameters() if w.requires_grad}
    assert adapted == {f"network.blocks.{number}.self_attn.input" for number in (0, 1)}
    with pytest.raises(HarkenError, match=r"Choose from: .*self_attn\.input"):
        encoder_of(hub("parakeet"), lora={"targets": ["q_proj"]})


def test_filled_batches_and_one_compiled_graph_give_the_same_gradients(hub, monkeypatch):
    """As on a GPU, with adapters."""
    monkeypatch.setattr(fast.KERNELS, "on", False)
    monkeypatch.setattr(compiling, "BACKEND", counter := CompileCounterWithBackend("eager"))
    monkeypatch.setattr(compiling, "_compile", cache(compiling._compile.__wrapped__))
    model, batch = ctc_model(hub, source=hub("parakeet-tdt"), lora={"rank": 2})
    expected = gradients(model, batch)
    monkeypatch.setattr(shapes, "_plans", lambda device: True)
    for path in (fast.FILLED, fast.FUSED_CONVOLUTIONS, fast.COMPILED):
        monkeypatch.setattr(path, "on", True)
        monkeypatch.setattr(path, "device_type", "cpu")
    torch.testing.assert_close(gradients(model, batch), expected, rtol=1e-3, atol=1e-3)
    assert fast.COMPILED.on
    assert counter.frame_count == 3  # The subsampler, and blocks whose input does and does not train.


def test_it_is_offered_the_fast_paths_of_a_conformer(hub):
    spec = PretrainedEncoderSpec(source=hub("parakeet"))
    assert {fast.FILLED, fast.COMPILED} <= set(candidates(spec, torch.device("cuda"), "bf16-mixed"))
    assert (fast.KERNELS in candidates(spec, torch.device("cpu"), "32-true")) == fast.KERNELS.on


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("config.json", '"silu"', '"gelu"', "hidden_act=gelu"),
        ("processor_config.json", '"feature_size": 16', '"feature_size": 24', "makes 24 bands"),
        ("config.json", '"pad_token_id": ', '"pad_token_id": 7, "unused": ', "for the model's blank"),
        ("tokenizer.json", None, None, "tokenizer of .* is missing"),
    ],
)
def test_a_folder_that_would_give_wrong_text_is_refused(hub, tmp_path, file, old, new, complaint):
    path = shutil.copytree(hub("parakeet"), tmp_path / "model") / file
    path.write_text(path.read_text().replace(old, new)) if old else path.unlink()
    with pytest.raises(HarkenError, match=complaint):
        harken.load(path.parent)


def test_a_tokenizer_of_another_size_is_refused(hub, tmp_path):
    folder = shutil.copytree(hub("parakeet"), tmp_path / "model")
    shutil.copy(f"{hub('parakeet-tdt')}/tokenizer.json", folder)
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    with pytest.raises(HarkenError, match=f"It has {size + 2} tokens, and the weights {size}"):
        harken.load(folder)


@torch.no_grad()
def test_an_extended_vocabulary_writes_what_the_released_one_does_until_it_trains(hub):
    spec = PretrainedEncoderSpec(source=hub("parakeet"))
    model = CtcSpec()
    tokenizer = model.make_tokenizer(TokenizerSpec(kind="pretrained"), spec, ["één дом"])
    released, inputs = harken.load(hub("parakeet")), Padded.from_rows([torch.from_numpy(babble(2))])
    (found,) = model.build(spec.build(), tokenizer).eval().decode(inputs)
    assert tokenizer.vocab_size > released.tokenizer.vocab_size
    assert found.tokens == released.model.decode(inputs)[0].tokens
