"""A small random Whisper with OpenAI's layout of tokens, timestamps included, as other runtimes expect."""

from itertools import islice, product

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from harken.pretrained.source import quiet_transformers

END, FIRST_TIME = 50257, 50364


@quiet_transformers()
def save(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("\u0120" + "".join(letters) for letters in product("abcdefghijklmnop", repeat=4))
    pieces = [*alphabet, *islice(words, END - len(alphabet) - 1), ""]  # CTranslate2 looks for the last.
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    codes, tasks = list(LANGUAGES)[:99], ["translate", "transcribe"]
    names = ["endoftext", "startoftranscript", *codes, *tasks, "startoflm", "startofprev", "nocaptions"]
    ids = {name: END + index for index, name in enumerate([*names, "notimestamps"])}
    tokenizer.add_special_tokens([f"<|{name}|>" for name in ids])
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(folder)
    controls = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END)
    controls["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {
        f"{half}_{name}": value
        for half in ("encoder", "decoder")
        for name, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 64))
    }
    torch.manual_seed(0)
    config = hf.WhisperConfig(vocab_size=FIRST_TIME + 1501, d_model=16, init_std=0.4, **sizes, **controls)
    model = hf.WhisperForConditionalGeneration(config)
    model.model.decoder.embed_tokens.weight.data[END:] /= 4  # A trained model seldom writes these.
    model.generation_config = hf.GenerationConfig(
        **controls,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in codes},
        task_to_id={task: ids[task] for task in tasks},
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=[1, 2],
        begin_suppress_tokens=[END],
        prev_sot_token_id=ids["startofprev"],
    )
    model.save_pretrained(folder)
    hf.WhisperFeatureExtractor().save_pretrained(folder)
    return str(folder)
