"""A released speech LLM, whole. Each row is its own chat around the projected audio, and then the answer."""

import bisect
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor

from harken.batch import Batch, Languages
from harken.decoding.beam import beam_search
from harken.decoding.methods import DecoderOutput, run_search
from harken.decoding.search import Hypothesis, NBest, Search
from harken.encoders import Encoder, EncoderSpec
from harken.errors import HarkenError
from harken.models.base import MODELS, Loss, Model, ModelSpec, OutputCap, Rejection, SpeechFacts
from harken.models.llm import CausalLmScorer, LanguageModel
from harken.models.speech_llm_prompt import ChatTokens, find_language
from harken.nn.losses import cross_entropy, require_ids_below, with_end
from harken.pretrained import FAMILIES, PretrainedEncoderSpec
from harken.pretrained.lora import Lora, recompute_activations
from harken.pretrained.source import Pretrained
from harken.pretrained.speech_llm import AUDIO, PROMPT, SpeechLlmEncoder, transcript_tokenizer
from harken.sequences import Padded
from harken.text.tokenizers import Tokenizer, TokenizerSpec

log = logging.getLogger(__name__)

_HOUR = 3600
_TOKENS_PER_SECOND = 20.0  # Some scripts take a token or more a character.
_HEADER_TOKENS = 12  # Room for naming any language.


@MODELS.register
class SpeechLlmSpec(Pretrained, ModelSpec):
    kind: str = "speech_llm"
    lora: Lora = None
    """For the LLM. Without it, all of the LLM trains."""
    checkpointing: bool = False
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    prompt: str | None = None
    """For rows that have none. Unset, it is the family's own."""
    language: str | None = None
    """For rows that have none. Unset, decoding uses `trained_language`, or else detects it."""
    trained_language: str | None = None
    """A run sets this if all of its training rows are in one language."""
    added_languages: tuple[str, ...] = ()
    """A run lists here those of its training rows that the released model lacks."""
    template: str | None = None
    """A run works this out from the chat template."""

    @field_validator("template")
    @classmethod
    def _has_both_places(cls, template: str | None) -> str | None:
        if template is not None and (template.count(AUDIO), template.count(PROMPT)) != (1, 1):
            raise ValueError(f"{template!r} must hold {AUDIO} and {PROMPT}, once each.")
        return template

    def family(self) -> type[SpeechLlmEncoder]:
        model_type = self.read("AutoConfig").model_type
        families = {key: each for key, each in FAMILIES.kinds().items() if issubclass(each, SpeechLlmEncoder)}
        if model_type not in families:
            raise HarkenError(
                f"model.source={self.source} is a {model_type} model. Name a speech LLM of one of these "
                f"sorts: {', '.join(families)}."
            )
        return families[model_type]

    def settled(self, before: ModelSpec | None) -> Self:
        """A chat template may print the date, so a run keeps the text that it began with."""
        kept = before.template if isinstance(before, SpeechLlmSpec) and before.source == self.source else None
        return self.model_copy(update={"template": self.template or kept or self.read_template()})

    def read_template(self) -> str:
        template = self.family().template(self)
        if (template.count(AUDIO), template.count(PROMPT)) != (1, 1):
            raise HarkenError(
                f"The chat template of {self.source} has no one place for the speech and one for a prompt. "
                "Copy chat_template.jinja into it from the model that it was made from."
            )
        return template

    def make_tokenizer(
        self, spec: TokenizerSpec | None, encoder: EncoderSpec, texts: Iterable[str]
    ) -> Tokenizer:
        if not isinstance(encoder, PretrainedEncoderSpec) or encoder.folder != self.folder:
            raise HarkenError(
                f"The LLM of {self.source} needs its own encoder. Name the whole model with "
                "model.source=NAME, and leave the encoder's name out."
            )
        return transcript_tokenizer(self, spec)

    def build(self, encoder: Encoder, tokenizer: Tokenizer) -> "SpeechLlmModel":
        if not isinstance(encoder, self.family()):
            raise HarkenError(f"The LLM of {self.source} needs its own encoder. Give both the same source.")
        return SpeechLlmModel(encoder, self)


class SpeechLlmModel(Model):
    encoder: SpeechLlmEncoder
    heads = ("decoder",)

    def __init__(self, encoder: SpeechLlmEncoder, spec: SpeechLlmSpec) -> None:
        super().__init__(encoder)
        self.spec, self.cap = spec, OutputCap(_TOKENS_PER_SECOND)
        self._names, self._added_languages = encoder.languages(), spec.added_languages
        self._trained_language = spec.trained_language
        self.search_options = ("prompt", "hotwords", *(["language"] if self._names else []))
        if spec.language and not self._names:
            raise HarkenError(f"{spec.source} is never told the language. Leave model.language out.")
        self.chat = ChatTokens(spec, spec.template or spec.read_template(), encoder.language_header)
        network = encoder.read_network(spec)
        self.projector = getattr(network.model, encoder.projector_name)
        for name in (encoder.encoder_name, encoder.projector_name):
            delattr(network.model, name)
        self.llm = LanguageModel(network)
        self.llm.require_usable(spec.source)
        if spec.lora:
            spec.lora.apply(network.requires_grad_(False).model.language_model)
        if spec.checkpointing:
            recompute_activations(network)
        ends = np.ravel(network.generation_config.eos_token_id or [])
        self._ends = [self.chat.end, *{*ends.tolist()} - {self.chat.end}]
        self._room = self._room_beside(self.prompt_text(None))

    def observe(self, facts: SpeechFacts) -> None:
        """Neither the window nor the cap shrinks: the model still knows long clips and fast languages."""
        self.cap.fit(max(facts.top_token_rate, _TOKENS_PER_SECOND))
        codes = {self._training_language(language) for language in facts.languages}
        if self._names and None in codes:
            log.warning(
                f"Some training rows name no language, so {self.spec.source} learns to answer them with "
                "'language None', its sign for no speech. Set model.language=CODE, or give each row one."
            )
        self._trained_language = next(iter(codes)) if len(codes) == 1 else None
        added = {*self._added_languages, *filter(None, codes)} - self._names.keys()
        self._added_languages = tuple(sorted(added))

    def learned_settings(self) -> dict[str, Any]:
        return {"trained_language": self._trained_language, "added_languages": list(self._added_languages)}

    def require_languages(self, languages: Iterable[str | None], search: Search | None = None) -> None:
        for language in languages:
            if search is None:
                self._training_language(language)
            else:
                self._decoding_language(language, search)

    def require_prompt(self, prompt: str, num_samples: int, num_tokens: int) -> None:
        excess = self._positions(num_samples) + num_tokens - self._room_beside(self.prompt_text(prompt))
        if excess > 0:
            raise HarkenError(
                f"With its prompt, this row exceeds the LLM's {self.llm.context:,} positions by {excess:,}. "
                "Shorten the prompt, or split the clip."
            )

    def forward(self, batch: Batch) -> Loss:
        require_ids_below(self.llm.num_tokens, batch.targets, batch.ids)
        audio = self.encoder.project(self.projector, self.encode(batch))
        rows, answers = [], []
        for name, frames, text, language, prompt in zip(
            batch.ids, audio.rows(), batch.targets.rows(), batch.languages, batch.prompts, strict=True
        ):
            header = self.chat.header(self._name(self._training_language(language)))
            answers.append(torch.cat([torch.tensor(header, dtype=torch.int64), text]))
            request = self.request(frames, self.prompt_text(prompt))
            rows.append(torch.cat([request, self.llm.token_inputs(answers[-1])]))
            if len(rows[-1]) > self.llm.context:
                raise HarkenError(
                    f"With its prompt, utterance '{name}' takes {len(rows[-1]):,} positions, and the LLM has "
                    f"{self.llm.context:,}. Shorten the prompt, or split the clip."
                )
        states = self.llm.states(Padded.from_rows(rows)).rows()
        # The request's last position predicts the answer's first token, and the answer's last one the end.
        predictors = torch.cat([row[-len(answer) - 1 :] for row, answer in zip(states, answers, strict=True)])
        labels, smoothing = with_end(answers, self.chat.end), self.spec.label_smoothing
        total = cross_entropy(self.llm.logits, self.llm.num_tokens, predictors, labels, smoothing)
        return Loss(total, len(labels), {"cross_entropy": total.detach()})

    def complete(self, search: Search) -> Search:
        """Hot words go into the prompt, and so call for no wide beam."""
        search = super().complete(search.updated(beam=search.beam or search.nbest))
        self.require_languages([None], search)
        self._room_beside(self.prompt_text(None, search))
        return search

    def search(self, inputs: Padded, search: Search, languages: Languages) -> list[NBest]:
        return self.search_with_prompts(inputs, search, languages, [None] * len(inputs))

    def search_with_prompts(
        self, inputs: Padded, search: Search, languages: Languages, prompts: Sequence[str | None]
    ) -> list[NBest]:
        outputs = self.outputs(inputs, search, languages, prompts)
        found = zip(run_search(search, outputs), outputs["languages"], strict=True)
        return [[self._transcript(each, language) for each in nbest] for nbest, language in found]

    def outputs(
        self, inputs: Padded, search: Search, languages: Languages, prompts: Sequence[str | None] = ()
    ) -> dict[str, Any]:
        audio = self.encoder.project(self.projector, self.encoder(inputs))
        codes = [self._decoding_language(language, search) for language in languages]
        text_caps = self.cap(inputs.lengths / self.encoder.sample_rate).tolist()
        starts, caps = [], []
        for frames, code, prompt, cap in zip(
            audio.rows(), codes, prompts or [None] * len(inputs), text_caps, strict=True
        ):
            # Told no language, a model that names one writes the header itself.
            header = self.chat.header(self._name(code)) if code else []
            starts.append(self.request(frames, self.prompt_text(prompt, search), header))
            if (room := self.llm.context - len(starts[-1])) < 1:
                raise HarkenError(
                    f"A clip and its prompt take {len(starts[-1]):,} positions, and the LLM has "
                    f"{self.llm.context:,}. Shorten the prompt, or give fewer hot words."
                )
            cap += _HEADER_TOKENS if self._names and not code else 0
            caps.append(min(cap, room) if len(frames) else 0)  # A clip too short for a frame says nothing.
        scorer = partial(ScorerWithEnds, self.llm, starts, self._ends)
        return {"decoder": DecoderOutput(scorer, caps, self.chat.end, per_token=True), "languages": codes}

    def languages_of(self, inputs: Padded, search: Search) -> Languages:
        if (code := self._decoding_language(None, search)) or not self._names:
            return [code] * len(inputs)
        decoder = self.outputs(inputs, search, [None] * len(inputs))["decoder"]
        caps = [min(cap, _HEADER_TOKENS) for cap in decoder.caps]
        found = beam_search(decoder.start_scorer(), caps, decoder.end, beam=1)
        return [self._transcript(nbest[0], None).language for nbest in found]

    def prompt_text(self, of_row: str | None, search: Search | None = None) -> str:
        """What the caller says, else the row, else the model, else its family. Then any hot words."""
        given = search and search.prompt, of_row, self.spec.prompt
        text = next((each.strip() for each in given if each and each.strip()), self.encoder.default_prompt)
        hotwords = [word.strip() for word in search.hotwords if word.strip()] if search else []
        return self.encoder.with_hotwords(text, hotwords) if hotwords else text

    def request(self, audio: Tensor, prompt: str, header: Sequence[int] = ()) -> Tensor:
        """All that the LLM reads before it writes."""
        before, after = self.chat.around_audio(prompt)
        text = self.llm.token_inputs(torch.tensor([*before, *after, *header], dtype=torch.int64))
        # A batch with no frame at all has not been through the projector.
        return torch.cat([text[: len(before)], audio.reshape(-1, self.llm.dim), text[len(before) :]])

    def text_seconds(self, seconds: np.ndarray, num_tokens: np.ndarray) -> np.ndarray:
        """A token costs the LLM as much as a frame does."""
        return (_HOUR / self._positions(_HOUR * self.encoder.sample_rate) * num_tokens).astype(np.float32)

    @property
    def max_samples(self) -> int:
        """What leaves room in the LLM's context for the text of fast speech."""
        rate = self.encoder.sample_rate
        per_sample = float(self.cap.tokens_per_second) / rate
        lengths, room = range(_HOUR * rate), float(self._room)
        return bisect.bisect(lengths, room, key=lambda count: self._positions(count) + per_sample * count) - 1

    def reject_reason(self, num_samples: int, tokens: Sequence[int]) -> Rejection | None:
        if (positions := self._positions(num_samples)) + len(tokens) > self._room:
            return Rejection(
                "beyond_context",
                f"{self.llm.context - self._room} prompt tokens, {positions} audio frames and {len(tokens)} "
                f"text tokens exceed the LLM's {self.llm.context} positions. Split the clip.",
            )
        return self.reject_audio(num_samples, positions, None)

    def _positions(self, num_samples: int) -> int:
        return int(self.encoder.projected_lengths(self.encoder.output_lengths(torch.tensor([num_samples]))))

    def _room_beside(self, prompt: str) -> int:
        """The positions that are left for the speech and its text."""
        taken = sum(map(len, self.chat.around_audio(prompt))) + (_HEADER_TOKENS if self._names else 0)
        if taken + 2 > self.llm.context:
            raise HarkenError(
                f"A prompt of {taken:,} tokens leaves no room for the speech in the LLM's "
                f"{self.llm.context:,} positions. Shorten it."
            )
        return self.llm.context - taken

    def _training_language(self, of_row: str | None) -> str | None:
        language = of_row or self.spec.language
        return find_language(language, tuple(self._names))[0] if language and self._names else None

    def _decoding_language(self, of_row: str | None, search: Search) -> str | None:
        """What the caller says, else the row, else the model. None leaves the model to detect it."""
        if search.language == "auto":
            return None
        language = search.language or of_row or self.spec.language or self._trained_language
        if (code := self._training_language(language)) and code not in self._codes:
            raise HarkenError(
                f"{self.spec.source} has no language '{language}'. Choose from: {', '.join(self._codes)}. "
                "Or train it on that language, or let it guess with --language auto."
            )
        return code

    @property
    def _codes(self) -> list[str]:
        return sorted({*self._names, *self._added_languages})

    def _name(self, code: str | None) -> str | None:
        return code and (self._names.get(code) or find_language(code, tuple(self._names))[1])

    def _transcript(self, answer: Hypothesis, language: str | None) -> Hypothesis:
        if language:
            return replace(answer, language=language)
        name, tokens = self.chat.split_answer(answer.tokens)
        code = next((code for code in self._codes if self._name(code) == name), None)
        return replace(answer, tokens=tokens, language=code)


class ScorerWithEnds(CausalLmScorer):
    """For an LLM that has several ways to end. The first stands for whichever is the likeliest."""

    def __init__(self, llm: LanguageModel, prompts: Sequence[Tensor], ends: list[int]) -> None:
        super().__init__(llm, prompts)
        self._ends = ends

    def log_probs(self) -> Tensor:
        log_probs = super().log_probs()
        for other in self._ends[1:]:
            log_probs[..., self._ends[0]] = log_probs[..., self._ends[0]].maximum(log_probs[..., other])
            log_probs[..., other] = -torch.inf
        return log_probs
