"""Small random speech LLMs of transformers' real classes, with chats laid out as the released models' are."""

from functools import partial

import safetensors.torch
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

_TEXT = ["turn the light on and off", "set a timer", "language English", "language French", "system user"]
_LLM = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
_LLM |= {"num_key_value_heads": 1, "initializer_range": 0.5, "max_position_embeddings": 640}
_QWEN_CHAT = (
    "<|im_start|>system\n"
    "{% for turn in messages if turn.role == 'system' %}{{ turn.content[0].text }}{% endfor %}<|im_end|>\n"
    "<|im_start|>user\n<|audio_start|><|audio_pad|><|audio_end|><|im_end|>\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    "{% for turn in messages if turn.role == 'assistant' %}"
    "<|im_start|>assistant\n{{ turn.content[0].text }}<|im_end|>\n{% endfor %}"
)
_GRANITE_3_CHAT = (
    "{% if messages[0].role != 'system' %}<|start_of_role|>system<|end_of_role|>"
    "Today's Date: {{ strftime_now('%B %d, %Y') }}.<|end_of_text|>\n{% endif %}"
    "{% for turn in messages %}"
    "<|start_of_role|>{{ turn.role }}<|end_of_role|>{{ turn.content }}<|end_of_text|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)
_GRANITE_4_CHAT = "{% for turn in messages %}USER: {{ turn.content }}\n ASSISTANT:{% endfor %}"


def _byte_pairs(special, tags):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(_TEXT, trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in special])
    tokenizer.add_tokens(tags)
    return tokenizer


def _qwen3_asr(folder):
    """Two tokens end a text, `<asr_text>` is not marked as special, and the weights have spare rows."""
    special = "endoftext", "im_start", "im_end", "audio_start", "audio_end", "audio_pad"
    marks = {"audio_token": "audio_pad", "audio_bos_token": "audio_start", "audio_eos_token": "audio_end"}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=_byte_pairs(special, ["<think>", "<asr_text>"]),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens={role: f"<|{name}|>" for role, name in marks.items()},
    )
    ends = [tokenizer.pad_token_id, tokenizer.eos_token_id]
    audio = {"num_mel_bins": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
    audio |= {"d_model": 8, "output_dim": 16, "downsample_hidden_size": 4, "n_window_infer": 200}
    config = hf.Qwen3ASRConfig(
        audio_config=audio | {"initializer_range": 0.4},
        text_config=_LLM | {"head_dim": 8, "vocab_size": len(tokenizer) + 3},
        audio_token_id=tokenizer.audio_token_id,
        eos_token_id=ends,
        pad_token_id=ends[1],
        initializer_range=0.4,
    )
    model = hf.Qwen3ASRForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(eos_token_id=ends, pad_token_id=ends[1])
    model.save_pretrained(folder)
    extractor = hf.Qwen3ASRFeatureExtractor(feature_size=16)
    hf.Qwen3ASRProcessor(extractor, tokenizer, _QWEN_CHAT).save_pretrained(folder)


def _granite_speech(folder, plus):
    """The pad token is also the end. As version 3.3 has, the plain one has a LoRA adapter in its folder."""
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=_byte_pairs(["end_of_text", "start_of_role", "end_of_role", "audio"], ["<think>"]),
        eos_token="<|end_of_text|>",
        pad_token="<|end_of_text|>",
        chat_template=_GRANITE_4_CHAT if plus else _GRANITE_3_CHAT,
    )
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    scales = {"logits_scaling": 2.0, "embedding_multiplier": 1.5, "residual_multiplier": 0.7}
    encoder = {"num_layers": 2, "hidden_dim": 8, "feedforward_mult": 1, "num_heads": 2}
    encoder |= {"output_dim": 5, "context_size": 20, "max_pos_emb": 20, "conv_kernel_size": 5, "dropout": 0}
    projector = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    projector |= {"encoder_hidden_size": 16 if plus else 8, "cross_attention_frequency": 1}
    kind = "GraniteSpeechPlus" if plus else "GraniteSpeech"
    config = getattr(hf, f"{kind}Config")(
        text_config=_LLM | ends | scales | {"vocab_size": len(tokenizer)},
        encoder_config=encoder | {"initializer_range": 0.4} | ({"cat_hidden_layers": [1]} if plus else {}),
        projector_config=projector | {"initializer_range": 0.4},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|audio|>"),
        has_lora_adapter=not plus,
        initializer_range=0.4,
    )
    model = getattr(hf, f"{kind}ForConditionalGeneration")(config)
    model.generation_config = hf.GenerationConfig(**ends)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm1d):
            layer.running_mean.normal_()
    model.save_pretrained(folder)
    if not plus:
        _save_adapter(model, folder)
    hf.GraniteSpeechProcessor(hf.GraniteSpeechFeatureExtractor(), tokenizer).save_pretrained(folder)


def _save_adapter(model, folder):
    """Under the names that the weights had in transformers 4."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder)
    weights = safetensors.torch.load_file(file := folder / "adapter_model.safetensors")
    older = {key.replace("model.language_model", "language_model.model"): weights[key] for key in weights}
    safetensors.torch.save_file(older, file)


MAKERS = {
    "qwen3-asr": _qwen3_asr,
    "granite-speech": partial(_granite_speech, plus=False),
    "granite-speech-plus": partial(_granite_speech, plus=True),
}
