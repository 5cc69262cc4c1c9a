"""What the exports of Whisper share: its folder for transformers, and the check of another runtime."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

from harken.errors import HarkenError
from harken.inference.export.base import trial_clips
from harken.inference.model_folder import SavedModel
from harken.models.whisper import WhisperModel
from harken.models.whisper_decoder import run_decoder
from harken.pretrained.lora import merge_adapters
from harken.sequences import Padded

TRIAL_TOKENS = 24
_MOST_SHORTFALL = 0.1  # Rounding may turn a near tie. A wrong weight costs several nats a token.


def require_whisper(saved: SavedModel, runtime: str) -> WhisperModel:
    if not isinstance(model := saved.model, WhisperModel):
        raise HarkenError(
            f"{runtime} runs Whisper, and this is a {saved.architecture.model.kind} model. Try --to onnx for "
            "CTC or a transducer, or --to transformers for a released speech LLM."
        )
    if model.encoder.spec.window != "full":
        raise HarkenError(
            f"This Whisper was trained on clips at their true length, and {runtime} always pads them to "
            "30 s. Train it with encoder.window=full."
        )
    return model


def decoding_language(model: WhisperModel) -> str | None:
    """That of the token with which the model decodes, unless it detects one."""
    return model.default_language and model.starts.code(model.default_language)


def save_for_transformers(model: WhisperModel, folder: Path) -> None:
    merge_adapters(model)
    encoder, source = model.encoder, model.encoder.spec
    network = source.read_model("WhisperForConditionalGeneration")
    network.model.encoder.load_state_dict(encoder.network.state_dict())
    network.model.decoder.load_state_dict(model.decoder.state_dict())
    generation = network.generation_config
    before_timestamps = model.banned[: model.starts.no_timestamps]
    generation.suppress_tokens = before_timestamps.nonzero()[:, 0].tolist()
    generation.begin_suppress_tokens = model.banned_first.nonzero()[:, 0].tolist() or None
    generation.alignment_heads = [list(head) for head in model.alignment_heads]
    if model.starts.languages:
        generation.forced_decoder_ids, generation.task = None, model.spec.task
        generation.language = (code := decoding_language(model)) and f"<|{code}|>"
    network.save_pretrained(folder)
    transformers.WhisperProcessor(encoder.extractor, source.read("AutoTokenizer")).save_pretrained(folder)
    encoder.extractor.save_pretrained(folder)  # CTranslate2's converter wants preprocessor_config.json.


def require_same_choices(
    model: WhisperModel, runtime: str, write: Callable[[np.ndarray, str], list[int]]
) -> str:
    """`write` gives the runtime's first `TRIAL_TOKENS` greedy tokens for a clip in a language.

    Each is held against the original's choice after the same tokens, so one near tie spoils no later token.
    """
    language, clips = decoding_language(model) or "en", trial_clips(model.encoder)
    start, shortfalls = model.starts.build(language, model.spec.task), []
    for clip in clips:
        text = [token for token in write(clip.numpy(), language) if token < model.end][:TRIAL_TOKENS]
        chosen = torch.tensor([*text, model.end][:TRIAL_TOKENS])
        frames = model.encoder(Padded.from_rows([clip]))
        states = run_decoder(model.decoder, torch.tensor([[*start, *text]]), frames)[0, len(start) - 1 :]
        logits = model.logits(states[: len(chosen)])
        best = logits.masked_fill(model.banned, -torch.inf).amax(1)
        shortfalls.append((best - logits.gather(1, chosen[:, None])[:, 0]).clamp(min=0))
    shortfall = torch.cat(shortfalls)
    same = f"{int((shortfall == 0).sum())} of {len(shortfall)} tokens on {len(clips)} clips"
    if not shortfall.mean() <= _MOST_SHORTFALL:
        raise HarkenError(
            f"{runtime} chose as the original does for only {same}, so nothing was written. "
            "Try the library versions in constraints.txt."
        )
    return f"{runtime} chose as the original does for {same}."
