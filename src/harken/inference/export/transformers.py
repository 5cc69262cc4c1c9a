"""A fine-tuned wav2vec2-family, Parakeet, Whisper or speech LLM as a folder that plain transformers loads."""

import copy
import json
from pathlib import Path
from typing import cast

import torch
import transformers
from torch import Tensor

from harken.errors import HarkenError
from harken.inference.export import parakeet, whisper
from harken.inference.export.base import EXPORTS, Target, require_agreement, trial_clips
from harken.inference.export.speech_llm import export_speech_llm
from harken.inference.model_folder import SavedModel
from harken.models.ctc import CtcModel
from harken.models.speech_llm import SpeechLlmModel
from harken.models.transducer import TransducerModel
from harken.models.whisper import WhisperModel
from harken.models.whisper_decoder import run_decoder
from harken.pretrained import PretrainedEncoder
from harken.pretrained.lora import merge_adapters
from harken.pretrained.parakeet import Parakeet
from harken.pretrained.source import Pretrained, quiet_transformers
from harken.pretrained.speech_llm import SpeechLlmEncoder
from harken.pretrained.whisper import Whisper
from harken.sequences import Padded

_BLANK = "<pad>"


@torch.no_grad()
@quiet_transformers()
def to_transformers(saved: SavedModel, folder: Path) -> str:
    model, encoder = saved.model, saved.model.encoder
    if isinstance(model, WhisperModel):
        return _export_whisper(whisper.require_whisper(saved, "transformers"), folder)
    if isinstance(model, SpeechLlmModel):
        return export_speech_llm(model, folder)
    if isinstance(model, CtcModel) and isinstance(encoder, Parakeet):
        return parakeet.export_ctc(model, encoder, saved.tokenizer.pieces, folder)
    if isinstance(model, TransducerModel) and isinstance(encoder, Parakeet):
        return parakeet.export_transducer(model, encoder, saved.tokenizer.pieces, folder)
    is_wav2vec2 = isinstance(encoder, PretrainedEncoder) and not isinstance(
        encoder, Whisper | SpeechLlmEncoder
    )
    if isinstance(model, CtcModel) and is_wav2vec2:
        return _export_ctc(model, cast(PretrainedEncoder, encoder), saved.tokenizer.pieces, folder)
    raise HarkenError(
        f"transformers has no class for this {saved.architecture.model.kind} model. It takes Whisper, "
        "a released speech LLM, CTC or a transducer on Parakeet, and CTC on an encoder of the wav2vec2 "
        "family. Use `harken.load` or, for a transducer or a CTC head, --to onnx."
    )


def _export_ctc(model: CtcModel, encoder: PretrainedEncoder, pieces: list[str], folder: Path) -> str:
    if any(" " in piece and piece != " " for piece in pieces):
        raise HarkenError("transformers' CTC has no word pieces. Use tokenizer=character, or --to onnx.")
    clips = trial_clips(encoder)
    expected = model.ctc_log_probs(Padded.from_rows(clips)).rows()
    merge_adapters(model)
    config = copy.deepcopy(encoder.network.config)
    config.vocab_size, config.pad_token_id = len(pieces) + 1, len(pieces)
    config.bos_token_id = config.eos_token_id = None
    network = transformers.AutoModelForCTC.from_config(config)
    network.base_model.load_state_dict(encoder.network.state_dict())
    network.lm_head.load_state_dict(model.head.state_dict())
    network.save_pretrained(folder)

    space = next(mark for mark in "|\u2581\ue000" if mark not in pieces)
    names = [space if piece == " " else piece for piece in [*pieces, _BLANK]]
    (file := folder / "vocab.json").write_text(json.dumps({name: index for index, name in enumerate(names)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(
        str(file), word_delimiter_token=space, pad_token=_BLANK, bos_token=None, eos_token=None
    )
    by_filter_banks = config.model_type == "wav2vec2-bert"
    processor = "Wav2Vec2BertProcessor" if by_filter_banks else "Wav2Vec2Processor"
    getattr(transformers, processor)(encoder.extractor, tokenizer).save_pretrained(folder)
    encoder.extractor.save_pretrained(folder)  # Other tools look for preprocessor_config.json.

    # w2v-BERT's extractor pads an odd frame into a last, masked one.
    exported = _read_back(folder, "AutoModelForCTC", clips)
    found = [row[: len(own)] for row, own in zip(exported, expected, strict=True)]
    cut = -1 if by_filter_banks else None
    return require_agreement([row[:cut] for row in found], [row[:cut] for row in expected])


def _export_whisper(model: WhisperModel, folder: Path) -> str:
    encoder, clips = model.encoder, trial_clips(model.encoder)
    tokens = torch.tensor([[*model.starts.build(model.default_language or "en", model.spec.task), 5, 6]])
    states = [run_decoder(model.decoder, tokens, encoder(Padded.from_rows([clip])))[0] for clip in clips]
    expected = [model.logits(row).log_softmax(-1) for row in states]
    whisper.save_for_transformers(model, folder)
    found = _read_back(folder, "WhisperForConditionalGeneration", clips, decoder_input_ids=tokens)
    return require_agreement(found, expected)


def _read_back(folder: Path, class_name: str, clips: list[Tensor], **inputs: Tensor) -> list[Tensor]:
    """The log-probabilities that plain transformers gives for each clip."""
    exported = Pretrained(source=str(folder))
    network, extract = exported.read_model(class_name), exported.read("AutoProcessor").feature_extractor
    rate = extract.sampling_rate
    features = (extract(clip.numpy(), sampling_rate=rate, return_tensors="pt") for clip in clips)
    return [network(**each, **inputs).logits[0].log_softmax(-1) for each in features]


EXPORTS.add("transformers", Target(to_transformers))
