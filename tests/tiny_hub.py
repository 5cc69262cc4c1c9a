"""Small random models of transformers' real classes, saved as folders."""

import json

import tiny_speech_llms
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from harken.batch import Batch
from harken.models import Architecture
from harken.pretrained.source import quiet_transformers
from harken.sequences import Padded
from harken.testing import random_inputs
from harken.text.tokenizers import TokenizerSpec

TEXT = ["turn the light on and off", "set a timer for one two three minutes", "Speech: Transcript:"]
_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_WAVE = _TRANSFORMER | {
    "conv_dim": (8,) * 7,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_CONFORMER = _TRANSFORMER | {"subsampling_conv_channels": 16, "num_mel_bins": 16, "initializer_range": 0.2}
_LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
_WHISPER_CONTROLS = [
    "startoftranscript",
    "en",
    "fr",
    "de",
    "translate",
    "transcribe",
    "startofprev",
    "notimestamps",
]


def _wave(model_class, **settings):
    def save(folder):
        model_class(model_class.config_class(**_WAVE | settings)).save_pretrained(folder)
        hf.Wav2Vec2FeatureExtractor().save_pretrained(folder)

    return save


def _wav2vec2_ctc(folder):
    pieces = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDLUMWCFGYPBVK'XJQZ"]
    _wave(hf.Wav2Vec2ForCTC, vocab_size=len(pieces), pad_token_id=0, initializer_range=0.3)(folder)
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)


def _sure_wav2vec2(folder):
    """Its head is as sure of itself as a trained one, and often writes blanks, so its search is quick."""
    _wav2vec2_ctc(folder)
    model = hf.Wav2Vec2ForCTC.from_pretrained(folder)
    model.lm_head.weight.data *= 30
    model.lm_head.bias.data[0] = 60
    model.save_pretrained(folder)


def _w2v_bert(folder):
    config = hf.Wav2Vec2BertConfig(**_TRANSFORMER, conv_depthwise_kernel_size=5, add_adapter=True)
    hf.Wav2Vec2BertModel(config).save_pretrained(folder)
    hf.SeamlessM4TFeatureExtractor().save_pretrained(folder)


def _word_pieces(*controls, blank):
    """As NVIDIA's are: control tokens, then merges, then single characters, then the blank."""
    options = {"vocab_size": 60, "initial_alphabet": list("abcdefghijklmnopqrstuvwxyz'")}
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXT[:2], trainers.BpeTrainer(**options))
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    pieces = [*controls, *map("".join, merges), *sorted(p for p in trained.get_vocab() if len(p) == 1)]
    tokenizer = Tokenizer(models.BPE({piece: row for row, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens([blank])
    return hf.ParakeetTokenizer(tokenizer_object=tokenizer, unk_token="<unk>", pad_token="<pad>"), len(pieces)


def _save_parakeet(folder, model, tokenizer, output, never):
    """A trained model does not write control tokens, and so this one `never` does."""
    for name, value in model.state_dict().items():  # As made, norms and biases would hide a wrong mapping.
        if value.ndim == 1:
            value.uniform_(0.5, 1.5) if name.endswith(("running_var", "weight")) else value.normal_(0, 0.2)
    output.bias.data[never] = -30
    model.save_pretrained(folder)
    extractor = hf.ParakeetFeatureExtractor(feature_size=model.config.encoder_config.num_mel_bins)
    hf.ParakeetProcessor(extractor, tokenizer).save_pretrained(folder)


def _parakeet_ctc(folder):
    tokenizer, blank = _word_pieces("<unk>", blank="<pad>")
    config = hf.ParakeetCTCConfig(encoder_config=dict(_CONFORMER), vocab_size=blank + 1, pad_token_id=blank)
    _save_parakeet(folder, model := hf.ParakeetForCTC(config), tokenizer, model.ctc_head, never=[0])


def _parakeet_transducer(kind):
    """As the multilingual model: no biases, no scaled input, and control tokens among the pieces."""

    def save(folder, num_spare=0):
        spare = (f"spare{index}" for index in range(num_spare))
        tokenizer, blank = _word_pieces("<unk>", "<|nospeech|>", "<pad>", *spare, blank="<blank>")
        encoder = _CONFORMER | dict.fromkeys(["attention_bias", "convolution_bias", "scale_input"], False)
        encoder |= {
            "dropout": 0,
            "attention_dropout": 0,
        }  # So that runs on one rank and on two can be compared.
        settings = {"vocab_size": blank + 1, "blank_token_id": blank, "decoder_hidden_size": 16}
        config = getattr(hf, f"Parakeet{kind}Config")(encoder_config=encoder, **settings)
        model = getattr(hf, f"ParakeetFor{kind}")(config)
        durations = list(range(blank + 1, model.joint.head.out_features))
        model.generation_config = hf.GenerationConfig(
            decoder_start_token_id=blank, pad_token_id=2, suppress_tokens=durations or None
        )
        # transformers' TDT never leaves a frame at which it loops, so no token takes zero frames.
        _save_parakeet(folder, model, tokenizer, model.joint.head, never=[0, 1, 2, *durations[:1]])

    return save


def _byte_pairs(*controls):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(TEXT, trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in ("endoftext", *controls)])
    return tokenizer, tokenizer.token_to_id("<|endoftext|>")


def _whisper(folder):
    tokenizer, end = _byte_pairs(*_WHISPER_CONTROLS)
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(folder)
    ids = {name: end + 1 + index for index, name in enumerate(_WHISPER_CONTROLS)}
    controls = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], end)
    controls["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {
        f"{half}_{name}": value
        for half in ("encoder", "decoder")
        for name, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    }
    config = hf.WhisperConfig(vocab_size=end + 9, d_model=16, init_std=0.4, **sizes, **controls)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        **controls,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "fr", "de")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=[1, 2, *ids.values()],
        begin_suppress_tokens=[end],
        prev_sot_token_id=ids["startofprev"],
    )
    model.save_pretrained(folder)
    hf.WhisperFeatureExtractor().save_pretrained(folder)


def _gpt2(folder):
    """Learned positions, and no pad token."""
    tokenizer, end = _byte_pairs()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(folder)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 128, "initializer_range": 0.3}
    config = hf.GPT2Config(vocab_size=end + 1, bos_token_id=end, eos_token_id=end, **sizes)
    hf.GPT2LMHeadModel(config).save_pretrained(folder)


def _llama(folder):
    """Rotary positions, a start token, a chat template, and a pad token that is also the end."""
    tokenizer, end = _byte_pairs("start")
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", end + 1)])
    hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|start|>",
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        chat_template="<|start|>user: {{ messages[0].content }}<|endoftext|>assistant: ",
    ).save_pretrained(folder)
    controls = {"bos_token_id": end + 1, "eos_token_id": end}
    config = hf.LlamaConfig(vocab_size=end + 2, initializer_range=0.3, **_TRANSFORMER, **controls)
    hf.LlamaForCausalLM(config).save_pretrained(folder)


def _gemma4(folder):
    """Each layer has embeddings of its own, which it looks up by token."""
    tokenizer, end = _byte_pairs()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(folder)
    sizes = {"vocab_size": end + 1, "vocab_size_per_layer_input": end + 1, "hidden_size_per_layer_input": 4}
    sizes |= {"head_dim": 8, "global_head_dim": 8, "num_key_value_heads": 1, "sliding_window": 6}
    text = hf.Gemma4TextConfig(**_TRANSFORMER, **sizes, eos_token_id=end, initializer_range=0.3)
    placeholders = {"image_token_id": 10, "video_token_id": 11, "audio_token_id": 12}
    hf.Gemma4ForConditionalGeneration(hf.Gemma4Config(text_config=text, **placeholders)).save_pretrained(
        folder
    )


_MAKERS = {
    "wav2vec2": _wav2vec2_ctc,
    "wav2vec2-sure": _sure_wav2vec2,
    "mms": _wave(hf.Wav2Vec2Model, adapter_attn_dim=4, **_LAYER_NORM),
    "hubert": _wave(hf.HubertModel),
    "wavlm": _wave(hf.WavLMModel, **_LAYER_NORM),
    "w2v-bert": _w2v_bert,
    "whisper": _whisper,
    "parakeet": _parakeet_ctc,
    "parakeet-tdt": _parakeet_transducer("TDT"),
    "parakeet-rnnt": _parakeet_transducer("RNNT"),
    "gpt2": _gpt2,
    "llama": _llama,
    "gemma4": _gemma4,
    **tiny_speech_llms.MAKERS,
}
ENCODER_FAMILIES = list(_MAKERS)[:7]


def save(name, folder, seed=0, **options):
    torch.manual_seed(seed)
    with quiet_transformers():
        _MAKERS[name](folder, **options)
    return str(folder)


def build(encoder, model, own_tokenizer=True):
    """A model in evaluation mode, and its tokenizer."""
    architecture = Architecture.parse({"encoder": {"kind": "pretrained"} | encoder, "model": model})
    spec = None if own_tokenizer else TokenizerSpec(kind="character")
    tokenizer = architecture.model.make_tokenizer(spec, architecture.encoder, TEXT[:2])
    torch.manual_seed(0)
    return architecture.build(tokenizer).eval(), tokenizer


def batch_of(model, tokenizer, lengths, texts, **options):
    targets = Padded.from_rows([torch.tensor(tokenizer.encode(text), dtype=torch.int64) for text in texts])
    ids = [f"utt-{row}" for row in range(len(texts))]
    return Batch(ids, random_inputs(model.encoder, lengths), targets, **options)
