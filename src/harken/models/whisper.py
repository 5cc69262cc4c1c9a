"""OpenAI's Whisper, whole. Each row is the start tokens, a transcript and an end token, for one window."""

import logging
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from harken.batch import Batch, Languages
from harken.decoding.methods import DecoderOutput, run_search
from harken.decoding.search import Hypothesis, NBest, Search, Span
from harken.encoders import Encoder, EncoderSpec
from harken.errors import HarkenError
from harken.models.base import MODELS, Loss, Model, ModelSpec, OutputCap, Rejection, SpeechFacts
from harken.models.whisper_decoder import StartTokens, WhisperScorer, run_decoder
from harken.models.whisper_times import TimeTokens, alignment_heads, attend, beside, token_frames
from harken.models.whisper_windows import Phrase, Row, WindowMaker
from harken.nn.losses import cross_entropy, require_ids_below, with_end
from harken.pretrained import PretrainedEncoderSpec
from harken.pretrained.lora import Lora, recompute_activations
from harken.pretrained.whisper import Whisper
from harken.sequences import Padded
from harken.text.tokenizers import PretrainedTokenizer, Tokenizer, TokenizerSpec

log = logging.getLogger(__name__)

_NOT_WHISPER = "A Whisper decoder needs its own encoder. Name one, as in encoder=openai/whisper-small."
_TOKENS_PER_SECOND = 15.0  # All that Whisper's positions allow in a full window.
_UNSURE, _NO_SPEECH_PROBABILITY = math.exp(-1), 0.6  # OpenAI's test for a window with no speech.
_NO_SPEECH_NAMES = "<|nospeech|>", "<|nocaptions|>"
_AS_DECODED: dict[str, Any] = {"join": False, "timestamp_share": 0.0, "prompt_share": 0.0}


@MODELS.register
class WhisperSpec(ModelSpec):
    kind: str = "whisper"
    language: str | None = None
    """For rows that have none. Unset, decoding uses `trained_language`, or else detects it."""
    trained_language: str | None = None
    """A run sets this if all of its training rows are in one language."""
    stand_in_language: str | None = None
    """The language whose token is used for any that Whisper lacks."""
    task: Literal["transcribe", "translate"] = "transcribe"
    lora: Lora = None
    """For the decoder. Without it, all of the decoder trains."""
    checkpointing: bool = False
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    join_clips: bool = False
    """Fills each training window with several clips, if the encoder pads to a full one."""
    timestamp_share: float = Field(0.0, ge=0, le=1)
    """Of the training windows, those whose text has timestamps."""
    prompt_share: float = Field(0.0, ge=0, le=1)
    """Of those whose rows have no prompt, the ones that read the text of the row before."""

    def make_tokenizer(
        self, spec: TokenizerSpec | None, encoder: EncoderSpec, texts: Iterable[str]
    ) -> Tokenizer:
        if not isinstance(encoder, PretrainedEncoderSpec) or encoder.family() is not Whisper:
            raise HarkenError(_NOT_WHISPER)
        return encoder.own_tokenizer(spec)

    def build(self, encoder: Encoder, tokenizer: Tokenizer) -> "WhisperModel":
        if not isinstance(encoder, Whisper):
            raise HarkenError(_NOT_WHISPER)
        network: Any = encoder.spec.read_model("WhisperForConditionalGeneration", attn_implementation="sdpa")
        decoder = network.model.decoder
        if not network.proj_out.weight.equal(decoder.embed_tokens.weight):
            raise HarkenError(
                f"The output layer of {encoder.spec.source} is not tied to its embeddings, as Whisper's is. "
                "Name another model."
            )
        if self.lora:
            self.lora.apply(decoder.requires_grad_(False).layers)
        if self.checkpointing:
            recompute_activations(decoder)
        return WhisperModel(encoder, network, self, cast(PretrainedTokenizer, tokenizer))


class WhisperModel(Model):
    heads = ("decoder",)
    search_options = "language", "task", "prompt", "hotwords", "timestamps"
    encoder: Whisper
    banned: Tensor
    banned_first: Tensor

    def __init__(
        self, encoder: Whisper, network: Any, spec: WhisperSpec, tokenizer: PretrainedTokenizer
    ) -> None:
        super().__init__(encoder)
        decoder, config = network.model.decoder, network.generation_config
        encoder.keeps_silence = True
        self.decoder, self.spec, self.cap = decoder, spec, OutputCap(_TOKENS_PER_SECOND)
        self.search_defaults, self._tokenizer = Search(task=spec.task), tokenizer
        self._trained_language = spec.trained_language
        self._has_cut_a_prompt = False
        self.reads_timelines = bool(spec.timestamp_share or spec.prompt_share)
        self.starts = StartTokens(config, encoder.spec.source, spec.stand_in_language)
        self.end = int(torch.tensor(config.eos_token_id).min())
        self.alignment_heads = alignment_heads(config, decoder)
        self._max_tokens = decoder.embed_positions.num_embeddings - len(self.starts)
        classes = torch.arange(decoder.embed_tokens.num_embeddings)
        banned, banned_first = (
            torch.isin(classes, torch.tensor(ids or [], dtype=torch.int64))
            for ids in (config.suppress_tokens, config.begin_suppress_tokens)
        )
        self._require_controls(controls := tokenizer.controls())
        # Words may have been added after the control tokens, and an older tokenizer lacks the timestamps.
        self._controls = {*controls, *range(tokenizer.vocab_size, len(classes))}
        banned |= torch.isin(classes, torch.tensor([*self._controls - {self.end}]))
        self.register_buffer("banned", banned)
        self.register_buffer("banned_first", banned_first)
        self._no_speech = next((id for id, name in controls.items() if name in _NO_SPEECH_NAMES), None)
        first_time = self.starts.no_timestamps + 1
        times = range(first_time, first_time + encoder.window_samples // encoder.frame_samples + 1)
        self.times = TimeTokens(times, encoder.frame_samples) if self._controls.issuperset(times) else None
        self._windows = WindowMaker(
            encoder.sample_rate,
            encoder.window_samples,
            self._max_tokens,
            num_prompt_tokens=decoder.embed_positions.num_embeddings // 2 - 1,
            times=self.times,
            join=spec.join_clips and encoder.spec.window == "full",
            timestamp_share=spec.timestamp_share,
            prompt_share=0.0 if self.starts.previous is None else spec.prompt_share,
        )

    @property
    def max_samples(self) -> int:
        return self.encoder.window_samples

    @property
    def has_word_times(self) -> bool:
        return True

    def joined_seconds(self, seconds: np.ndarray, num_tokens: np.ndarray) -> np.ndarray | None:
        if not self._windows.join:
            return None
        return self.encoder.min_cost_seconds / self._windows.clips_per_window(seconds, num_tokens)

    def observe(self, facts: SpeechFacts) -> None:
        if not self.encoder.min_cost_seconds:  # On full windows, it has not forgotten long ones.
            super().observe(facts)
        self.cap.fit(max(facts.top_token_rate, _TOKENS_PER_SECOND))  # It still knows faster languages.
        # Whisper bans symbols such as quotation marks, and empty texts. The training text overrules that.
        self.banned[list(facts.token_ids)] = False
        self.banned_first.fill_(False)
        codes = {name and self._code(name) for name in map(self._language, facts.languages)}
        self._trained_language = codes.pop() if len(codes) == 1 else None

    def learned_settings(self) -> dict[str, Any]:
        return {"trained_language": self._trained_language}

    @property
    def default_language(self) -> str | None:
        """For decoding a row that names none."""
        return self.spec.language or self._trained_language or self.spec.stand_in_language

    def require_languages(self, languages: Iterable[str | None], search: Search | None = None) -> None:
        for language in languages:
            if chosen := self._language(language, search):
                self.starts.build(chosen, (search and search.task) or self.spec.task)
            elif search is None:
                raise HarkenError(
                    "Whisper must be told the language of its training speech, and some rows have none. "
                    "Set model.language=CODE, or give each row a `language`."
                )

    def forward(self, batch: Batch) -> Loss:
        require_ids_below(len(self.banned), batch.targets, batch.ids)
        maker = self._windows if self.training else replace(self._windows, **_AS_DECODED)
        # A batch with no seeds has no masks, but its clips must still be joined to fit the device.
        unseeded = [zlib.crc32(name.encode(errors="replace")) for name in batch.ids]
        windows = maker(rows := list(self._rows(batch)), batch.seeds or unseeded)
        if maker.join:
            seeds = batch.seeds and [batch.seeds[window.rows[0]] for window in windows]
            frames = self.encoder(Padded.from_rows([window.samples for window in windows]), seeds)
        else:
            frames = self.encode(batch)
        languages = self._or_detected(frames, [rows[window.rows[0]].language for window in windows])
        starts = [
            self._start(language, self.spec.task, window.prompt, window.is_timed)
            for language, window in zip(languages, windows, strict=True)
        ]
        texts = [torch.tensor(window.labels, dtype=torch.int64) for window in windows]
        tokens = Padded.from_rows(
            [torch.cat([torch.tensor(a), b]) for a, b in zip(starts, texts, strict=True)]
        )
        tokens, labels = tokens.to(frames.device), with_end(texts, self.end)
        states = tokens.with_data(run_decoder(self.decoder, tokens.data, frames)).rows()
        # The last start token predicts the first of the text.
        predictors = torch.cat([row[len(start) - 1 :] for row, start in zip(states, starts, strict=True)])
        total = cross_entropy(self.logits, len(self.banned), predictors, labels, self.spec.label_smoothing)
        return Loss(total, len(labels), {"cross_entropy": total.detach()})

    def complete(self, search: Search) -> Search:
        if search.hotwords and not search.beam:  # They go into the prompt, and need no wide beam.
            search = search.updated(beam=search.nbest)
        search = super().complete(search)
        self.require_languages([None], search)
        if (count := len(self._context(search))) > (most := self._windows.num_prompt_tokens):
            what = "The hot words and the prompt have" if search.hotwords else "The prompt has"
            raise HarkenError(f"{what} {count} tokens, and Whisper takes {most}. Give fewer words.")
        return search

    def search(self, inputs: Padded, search: Search, languages: Languages) -> list[NBest]:
        if (longest := int(inputs.lengths.max())) > self.max_samples:
            raise ValueError(f"Whisper decodes {self.max_samples} samples at most, not {longest}.")
        found = [[Hypothesis((), 0.0)] for _ in languages]
        if not (audible := inputs.lengths.nonzero()[:, 0].tolist()):
            return found
        inputs = inputs.select(audible)
        outputs = self.outputs(inputs, search, [languages[row] for row in audible])
        lists = run_search(search.model_copy(update={"timestamps": False}), outputs)
        heard = zip(
            audible, lists, inputs.rows(), outputs["frames"].rows(), outputs["languages"], strict=True
        )
        for row, (best, *others), clip, frames, name in heard:
            if (best.confidence or 0) < _UNSURE and self._hears_no_speech(frames):
                best, others = Hypothesis((), 0.0), []
            if search.timestamps and best.tokens:
                start = self._start(name, search.task or self.spec.task)
                best = replace(best, spans=self._spans(start, best.tokens, clip, frames))
            found[row] = [replace(each, language=self._code(name)) for each in (best, *others)]
        return found

    def outputs(self, inputs: Padded, search: Search, languages: Languages) -> dict[str, Any]:
        frames, prompt = self.encoder(inputs), self._fitted(self._context(search))
        chosen = self._or_detected(frames, [self._language(row, search) for row in languages])
        starts = [self._start(name, search.task or self.spec.task, prompt) for name in chosen]
        given = torch.tensor(starts, device=frames.device)
        scorer = partial(WhisperScorer, self.decoder, frames, given, self.banned, self.banned_first)
        room = self.decoder.embed_positions.num_embeddings - given.shape[1]
        caps = self.cap(inputs.lengths / self.encoder.sample_rate).clamp(max=room)
        decoder = DecoderOutput(scorer, caps.tolist(), self.end, per_token=True)
        return {"decoder": decoder, "languages": chosen, "frames": frames}

    def languages_of(self, inputs: Padded, search: Search) -> Languages:
        named = self._language(None, search)
        return [named] * len(inputs) if named else self._detect(self.encoder(inputs))

    def reject_reason(self, num_samples: int, tokens: Sequence[int]) -> Rejection | None:
        if not self._controls.isdisjoint(tokens):
            message = "The text holds one of Whisper's control tokens, such as <|0.00|>. Remove it."
            return Rejection("unknown_token", message)
        if len(tokens) > self._max_tokens:
            message = f"The text has {len(tokens)} tokens, and Whisper has room for {self._max_tokens}."
            return Rejection("text_too_long", f"{message} Split the clip.")
        return self.reject_audio(num_samples, min(num_samples, 1), self.max_samples)

    def _require_controls(self, controls: dict[int, str]) -> None:
        """Whisper's versions number them differently, and a folder may hold files from two."""
        starts = self.starts
        named = {"startoftranscript": starts.start, "notimestamps": starts.no_timestamps}
        for name, token in (named | starts.tasks | {"endoftext": self.end}).items():
            if controls.get(token) != f"<|{name}|>":
                raise self.encoder.spec.wrong_tokenizer(
                    f"Its token {token} is not <|{name}|>, as generation_config.json has it."
                )

    def _rows(self, batch: Batch) -> Iterator[Row]:
        for index, (clip, tokens) in enumerate(zip(batch.inputs.rows(), batch.targets.rows(), strict=True)):
            parts, before = batch.timelines[index] or ([(0.0, 1.0, tokens.tolist())], ())
            phrases = [Phrase(round(a * len(clip)), round(b * len(clip)), text) for a, b, text in parts]
            language = (name := self._language(batch.languages[index])) and self._code(name)
            yield Row(
                clip, phrases, language, self._fitted(self._encode_prompt(batch.prompts[index])), before
            )

    def _start(self, language: str, task: str, prompt: Sequence[int] = (), timed: bool = False) -> list[int]:
        """Whisper reads a prompt as what was said before the clip."""
        start = self.starts.build(language, task)
        return [*([self.starts.previous, *prompt] if prompt else []), *(start[:-1] if timed else start)]

    def _context(self, search: Search) -> list[int]:
        """The hot words come last, so that they are what is kept of too long a text."""
        hotwords = ", ".join(filter(None, map(str.strip, search.hotwords)))
        return self._encode_prompt(search.prompt) + self._encode_prompt(hotwords and f"{hotwords}.")

    def _encode_prompt(self, text: str | None) -> list[int]:
        if not (text := (text or "").strip()):
            return []
        if self.starts.previous is None:
            raise HarkenError(
                "This Whisper's generation_config.json has no prev_sot_token_id. Give no prompt."
            )
        return self._tokenizer.encode_plainly(f" {text}")

    def _fitted(self, prompt: list[int]) -> list[int]:
        """A row's prompt must not stop a run, and Whisper was trained on the end of a long one."""
        if len(prompt) > (most := self._windows.num_prompt_tokens) and not self._has_cut_a_prompt:
            self._has_cut_a_prompt = True
            log.warning(
                f"Whisper reads only the last {most} tokens of a row's prompt. The one that starts "
                f"'{self._tokenizer.decode(prompt[:8])}' has {len(prompt)}, and others may be too long."
            )
        return prompt[-most:]

    def _spans(self, start: list[int], text: Sequence[int], clip: Tensor, frames: Tensor) -> tuple[Span, ...]:
        tokens, size = torch.tensor([*start, *text], device=frames.device), self.encoder.frame_samples
        states, attention = attend(self.decoder, self.alignment_heads, tokens, frames, -(-len(clip) // size))
        first = len(start) - 1
        chances = self.logits(states[first:-1]).float().softmax(-1).gather(1, tokens[first + 1 :, None])[:, 0]
        places = token_frames(attention[first:].numpy(force=True), clip.numpy(force=True), size)
        if len(text) > 1 and any(map(str.isalnum, self._tokenizer.pieces[text[1]])):
            places[0] = beside(*places[:2])
        return tuple(Span(*place, chance) for place, chance in zip(places, chances.tolist(), strict=True))

    def _hears_no_speech(self, frames: Tensor) -> bool:
        if self._no_speech is None:
            return False
        chances = self._after_start(Padded.from_rows([frames]))[0].float().softmax(-1)
        return bool(chances[self._no_speech] > _NO_SPEECH_PROBABILITY)

    def _language(self, of_row: str | None, search: Search | None = None) -> str | None:
        """What the caller says, else the row, else the model. None leaves Whisper to detect it."""
        only = None if self.starts.languages else "en"
        if search is None:
            return of_row or self.spec.language or self.spec.stand_in_language or only
        if search.language == "auto":
            return only
        return search.language or of_row or self.default_language or only

    def _code(self, language: str) -> str:
        """A language that Whisper lacks keeps its own name, and not its stand-in's."""
        return self.starts.known(language) or language

    def _or_detected(self, frames: Padded, languages: Languages) -> list[str]:
        detected = iter(self._detect(frames.select([row for row, name in enumerate(languages) if not name])))
        return [name or next(detected) for name in languages]

    def _detect(self, frames: Padded) -> list[str]:
        if not len(frames):
            return []
        logits, codes = self._after_start(frames), list(self.starts.languages)
        return [codes[index] for index in logits[:, list(self.starts.languages.values())].argmax(1).tolist()]

    @torch.no_grad()
    def _after_start(self, frames: Padded) -> Tensor:
        """The logits with which Whisper names the language, or says that there is no speech."""
        start = torch.full((len(frames), 1), self.starts.start, device=frames.device)
        return self.logits(run_decoder(self.decoder, start, frames)[:, 0])

    def logits(self, states: Tensor) -> Tensor:
        return states @ self.decoder.embed_tokens.weight.T
