"""SLAM-ASR: a speech encoder, a projector, and a causal language model that writes the transcript.

Each row is prompt, speech, prompt, transcript and an end token. The speech is the projector's frames, as
published, or what the encoder's CTC head heard in them.
"""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, cast

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from harken.batch import Batch, Languages, Prompts
from harken.decoding.cross_check import Heard
from harken.decoding.methods import DecoderOutput, run_search
from harken.decoding.search import Hypothesis, NBest, Search
from harken.encoders import Encoder, EncoderSpec
from harken.encoders.base import Head
from harken.errors import HarkenError
from harken.models.base import MODELS, Architecture, Loss, Model, ModelSpec, OutputCap, Rejection, SpeechFacts
from harken.models.ctc_link import CtcLink, CtcLinkSpec, mishear, nearest, slots_of
from harken.models.embedding_ctc import EmbeddingCtc
from harken.models.frozen_head import FrozenHead
from harken.models.llm import CausalLmScorer, LlmSpec
from harken.models.prompts import Context, Lexicon, Prompter, PromptSpec, PromptTokens
from harken.nn.losses import cross_entropy, require_ids_below, with_end
from harken.nn.projectors import AnyProjector, StackSpec
from harken.pretrained.lora import LoraSpec
from harken.sequences import Padded
from harken.spec import Spec
from harken.testing import check_projector
from harken.text.tokenizers import PretrainedTokenizer, Tokenizer, TokenizerSpec

S = TypeVar("S", bound=Spec)

_HOUR = 3600
_HOTWORD_SHARE = 0.25
_CAP_FACTOR, _CAP_SLACK = 2, 8  # The most tokens that may be written for those that the CTC link gives.


@MODELS.register
class SlamSpec(ModelSpec):
    kind: str = "slam"
    llm: LlmSpec
    link: Literal["frames", "ctc", "auto"] = "frames"
    """What the LLM reads. `auto` is `ctc` if the encoder has a CTC head."""
    ctc_link: CtcLinkSpec = CtcLinkSpec()
    ctc_check: Literal["none", "flag", "replace", "auto"] = "none"
    """What becomes of a text that is far from the CTC head's. `auto` replaces it only with the CTC link."""
    head_pieces: tuple[str, ...] | None = None
    """A run that takes a saved model's encoder sets it to the vocabulary of that model's CTC head, if any."""
    projector: AnyProjector = StackSpec()
    match_embedding_scale: bool = True
    """Whether each projected frame is scaled to the typical length of the LLM's embeddings."""
    ctc_weight: NonNegativeFloat = 0.0
    """This much of `EmbeddingCtc`'s loss is added in the main stage, to keep the frames aligned."""
    prompt: PromptSpec = PromptSpec()
    prompt_tokens: PromptTokens | None = None
    """A run works these out from `prompt`."""
    has_first_stage: ClassVar[bool] = True
    skips_weights: ClassVar[bool] = True

    @property
    def uses_head(self) -> bool:
        return self.link == "ctc" or self.ctc_check != "none"

    def suited_to(self, encoder: EncoderSpec) -> Self:
        """The CTC link brings LoRA and training on hot words with it."""
        defaults = {} if encoder.fits_characters else self.projector.for_long_frames
        chosen: dict[str, Any] = {"projector": _with_defaults(self.projector, **defaults)}
        if "auto" in (self.link, self.ctc_check):
            has_head = bool(encoder.head_pieces() if self.head_pieces is None else self.head_pieces)
            if self.link == "auto":
                chosen["link"] = "ctc" if has_head else "frames"
            if self.ctc_check == "auto":
                chosen["ctc_check"] = "flag" if has_head and encoder.frozen else "none"
        if chosen.get("link", self.link) == "ctc":
            hotwords = _with_defaults(self.prompt.hotwords, share=_HOTWORD_SHARE)
            chosen["prompt"] = self.prompt.model_copy(update={"hotwords": hotwords})
            chosen["llm"] = _with_defaults(self.llm, lora=LoraSpec())
            chosen["ctc_check"] = "replace" if self.ctc_check == "auto" else self.ctc_check
        return self.model_copy(update=chosen)

    def settled(self, before: ModelSpec | None) -> Self:
        """A chat template may print the date, so a run keeps the tokens that it began with."""
        if isinstance(before, SlamSpec) and (before.prompt, before.llm) == (self.prompt, self.llm):
            return self.model_copy(update={"prompt_tokens": before.prompt_tokens})
        return self.model_copy(update={"prompt_tokens": self.prompt.tokens(self.llm.read("AutoTokenizer"))})

    def make_tokenizer(
        self, spec: TokenizerSpec | None, encoder: EncoderSpec, texts: Iterable[str]
    ) -> Tokenizer:
        return self.llm.own_tokenizer(spec)

    def build(self, encoder: Encoder, tokenizer: Tokenizer) -> "SlamModel":
        return SlamModel(encoder, cast(PretrainedTokenizer, tokenizer), self)

    def build_head(self, encoder: Encoder) -> FrozenHead:
        head, pieces = encoder.head, self.head_pieces
        if pieces is not None:  # The saved model's weights will be copied in.
            weight = torch.zeros(len(pieces) + 1, encoder.output_dim)
            head = Head(list(pieces), weight, torch.zeros(len(weight))) if pieces else None
        if head is None:
            raise HarkenError(
                "model.link=ctc and model.ctc_check need an encoder with a CTC head. Set model.link=frames "
                "model.ctc_check=none, or name such an encoder: encoder=nvidia/parakeet-ctc-0.6b, or a model "
                "from recipe=finetune_ctc."
            )
        if self.link != "ctc" and any(weight.requires_grad for weight in encoder.parameters()):
            raise HarkenError(
                "With model.link=frames, an encoder that trains drifts away from its CTC head. "
                "Set model.ctc_check=none, or encoder.frozen=true."
            )
        return FrozenHead(head, is_stored=pieces is not None)


def head_pieces_of(architecture: Architecture, tokenizer: Tokenizer) -> tuple[str, ...] | None:
    """`head_pieces`, for a run that takes the encoder of this saved model."""
    model = architecture.model
    if isinstance(model, SlamSpec):
        return model.head_pieces if model.uses_head else ()
    is_joint = model.kind in ("ctc_attention", "transducer", "pretrained_transducer")
    has_head = model.kind == "ctc" or (is_joint and model.model_dump()["ctc_weight"] > 0)
    return tuple(tokenizer.pieces) if has_head else ()


def _with_defaults(spec: S, **defaults: Any) -> S:
    """With these values for the settings that were not given."""
    return spec.model_copy(update={key: defaults[key] for key in defaults.keys() - spec.model_fields_set})


class _Speech(NamedTuple):
    """One row's."""

    frames: Tensor
    """The projector's output."""
    log_probs: Tensor | None
    """The CTC head's, on the host."""


class SlamModel(Model):
    """The first stage is cheap, because it leaves out one of the two large parts.

    With the CTC link the LLM learns from text alone. Without it the projector learns by `EmbeddingCtc`.
    """

    heads = ("decoder",)
    frame_norm: Tensor

    def __init__(self, encoder: Encoder, tokenizer: PretrainedTokenizer, spec: SlamSpec) -> None:
        super().__init__(encoder)
        self.head = spec.build_head(encoder) if spec.uses_head else None
        llm, own_tokenizer = spec.llm.build(), spec.llm.read("AutoTokenizer")
        self.projector, self.llm = spec.projector.build(encoder.output_dim, llm.dim), llm
        check_projector(self.projector, encoder.output_dim, llm.dim)
        self.prompt = spec.prompt_tokens or spec.prompt.tokens(own_tokenizer)
        self.prompter, self.lexicon = Prompter(spec.prompt, self.prompt, tokenizer, own_tokenizer), Lexicon()
        if (highest := self.prompter.highest_id) >= llm.num_tokens:
            raise HarkenError(
                f"The prompt has the token id {highest}, but {spec.llm.source} embeds only {llm.num_tokens}. "
                "Its tokenizer and weights do not belong together."
            )
        self._room = llm.context - self.prompter.length
        if self._room < 2:
            raise HarkenError(f"The prompt fills all {llm.context} positions of the LLM. Shorten it.")
        self.alignment, self.cap = EmbeddingCtc(llm.dim, llm.num_tokens), OutputCap()
        self.spec, self._tokenizer, self._unknown_token = spec, tokenizer, own_tokenizer.unk_token_id
        sample = llm.embed(torch.arange(0, llm.num_tokens, max(1, llm.num_tokens // 4096)))
        self.register_buffer("frame_norm", sample.norm(dim=-1).median())
        self.link: CtcLink | None = None
        if self.head and spec.link == "ctc":
            self.link = CtcLink(spec.ctc_link, self.head.pieces, tokenizer, llm.dim)
        self.starts_close = self.link is not None
        needs: dict[str, object] = {"prompt": True, "timestamps": self.head, "hotword_weight": self.link}
        needs["hotwords"] = self.link or spec.prompt.hotwords.share
        self.search_options = tuple(option for option in needs if needs[option])

    def observe(self, facts: SpeechFacts) -> None:
        super().observe(facts)
        self.alignment.tokens = torch.tensor(facts.token_ids, dtype=torch.int64)
        self.cap.fit(facts.top_token_rate)
        if self.link or self.spec.prompt.hotwords.share:
            self.lexicon = Lexicon(facts.texts)
        if self.head and self.link:
            was_training = self.encoder.training
            self.head.warn_if_foreign(self.encoder.eval(), facts.examples)
            self.encoder.train(was_training)

    def forward(self, batch: Batch) -> Loss:
        require_ids_below(self.llm.num_tokens, batch.targets, batch.ids)
        texts = [self._tokenizer.decode(row.tolist()) for row in batch.targets.rows()]
        if self.in_first_stage and self.link:
            return self._llm_loss(batch, texts, [None] * len(texts), {})
        audio = self._project(frames := self.encode(batch))
        if self.in_first_stage:
            return self.alignment(audio, batch, self.llm.embed)
        parts, log_probs = {}, None
        if self.spec.ctc_weight:
            parts["ctc"] = self.spec.ctc_weight * self.alignment(audio, batch, self.llm.embed).sum
        if self.head and self.link:
            log_probs = self.head(frames)
            if log_probs.data.requires_grad:
                parts["encoder_ctc"] = self.head.loss(log_probs, texts)
        return self._llm_loss(batch, texts, _by_row(audio, log_probs), parts)

    def complete(self, search: Search) -> Search:
        """Hot words need no wide beam here, and an LLM's is dear."""
        if search.hotwords and search.beam is None:
            search = search.updated(beam=search.nbest)
        return super().complete(search)

    def outputs(self, inputs: Padded, search: Search, languages: Languages) -> dict[str, Any]:
        return {"decoder": self._decoder(inputs, self._hear(inputs), search, [None] * len(inputs))}

    def search(self, inputs: Padded, search: Search, languages: Languages) -> list[NBest]:
        return self.search_with_prompts(inputs, search, languages, [None] * len(inputs))

    def search_with_prompts(
        self, inputs: Padded, search: Search, languages: Languages, prompts: Prompts
    ) -> list[NBest]:
        rows = self._hear(inputs)
        decoder = self._decoder(inputs, rows, search, prompts)
        lists = run_search(search.model_copy(update={"timestamps": False}), {"decoder": decoder})
        return [self._checked(found, row, search) for found, row in zip(lists, rows, strict=True)]

    @property
    def has_word_times(self) -> bool:
        return self.head is not None

    def text_seconds(self, seconds: np.ndarray, num_tokens: np.ndarray) -> np.ndarray:
        """A token costs the LLM as much as a frame does."""
        frame_seconds = _HOUR / max(1, self._num_frames(_HOUR * self.encoder.sample_rate))
        return (frame_seconds * num_tokens).astype(np.float32)

    @property
    def max_samples(self) -> int | None:
        """What leaves room in the LLM's context for the text of fast speech."""
        rate = self.encoder.sample_rate
        tokens_per_sample = float(self.cap.tokens_per_second) / rate
        fitting = bisect.bisect(
            range(_HOUR * rate),
            self._room,
            key=lambda count: self._num_positions(count, math.ceil(tokens_per_sample * count)),
        )
        return min(fitting - 1, self.encoder.max_samples or fitting)

    def reject_reason(self, num_samples: int, tokens: Sequence[int]) -> Rejection | None:
        if (highest := max(tokens, default=0)) >= self.llm.num_tokens:
            message = f"The text has the token id {highest}, and the LLM embeds {self.llm.num_tokens}."
            return Rejection("unknown_token", f"{message} Remove that token from the text.")
        if self._unknown_token in tokens:
            message = "The LLM's tokenizer cannot write some character of the text."
            return Rejection("unknown_token", f"{message} Use data.normalizer.replacements, or another LLM.")
        if (needed := self._num_positions(num_samples, len(tokens))) > self._room:
            remedy = "Split the clip." if self.link else "Split the clip, or raise model.projector.factor."
            return Rejection(
                "beyond_context",
                f"{self.prompter.length} prompt tokens, {needed - len(tokens)} audio frames and "
                f"{len(tokens)} text tokens exceed the LLM's {self.llm.context} positions. {remedy}",
            )
        return self.reject_audio(num_samples, self._num_frames(num_samples), self.encoder.max_samples)

    def require_prompt(self, prompt: str, num_samples: int, num_tokens: int) -> None:
        """A row that is only decoded has no tokens, and needs room for those of fast speech."""
        fast = math.ceil(float(self.cap.tokens_per_second) * num_samples / self.encoder.sample_rate)
        length = len(self.prompter.lines(Context(prompt)))
        if length > (most := max(0, self._room - self._num_positions(num_samples, num_tokens or fast))):
            raise HarkenError(
                f"The prompt has {length} tokens, and with this clip there is room for {most}. Shorten it."
            )

    def _num_frames(self, num_samples: int) -> int:
        return int(self.projector.output_lengths(self.encoder.output_lengths(torch.tensor([num_samples]))))

    def _num_positions(self, num_samples: int, num_tokens: int) -> int:
        """Those of the speech and the text. The CTC link gives about as many as the text has."""
        return num_tokens + (max(1, num_tokens) if self.link else self._num_frames(num_samples))

    def _project(self, frames: Padded) -> Padded:
        audio = self.projector(frames)
        values = audio.grid().float()
        if self.spec.match_embedding_scale:
            values = functional.normalize(values, dim=-1) * self.frame_norm
        return audio.with_data(values)

    def _hear(self, inputs: Padded) -> list[_Speech]:
        frames = self.encoder(inputs)
        return _by_row(self._project(frames), self.head(frames) if self.head else None)

    def _splice(self, speech: Tensor, context: Context) -> Tensor:
        head, tail = (
            self.llm.token_inputs(torch.tensor(ids).long()) for ids in self.prompter.around(context)
        )
        return torch.cat([head, speech, tail])

    def _llm_loss(
        self, batch: Batch, texts: Sequence[str], speech: Sequence[_Speech | None], parts: dict[str, Tensor]
    ) -> Loss:
        """With `parts` added to it."""
        targets = batch.targets.rows()
        prompts = [self._training_prompt(batch, row, text, speech[row]) for row, text in enumerate(texts)]
        rows = [torch.cat(row) for row in zip(prompts, map(self.llm.token_inputs, targets), strict=True)]
        states = self.llm.states(Padded.from_rows(rows)).rows()
        # The prompt's last position predicts the first token, and the text's last one predicts the end.
        predictors = torch.cat([row[len(prompt) - 1 :] for row, prompt in zip(states, prompts, strict=True)])
        labels = with_end(targets, self.prompt.end)
        own = cross_entropy(self.llm.logits, self.llm.num_tokens, predictors, labels)
        detached = {name: part.detach() for name, part in ({"cross_entropy": own} | parts).items()}
        return Loss(sum(parts.values(), own), len(labels), detached)

    def _training_prompt(self, batch: Batch, row: int, text: str, speech: _Speech | None) -> Tensor:
        """A row's draws follow from its id and its seed, and not from its batch."""
        num_samples, num_tokens = int(batch.inputs.lengths[row]), int(batch.targets.lengths[row])
        context = Context(batch.prompts[row])
        random = Random(f"{batch.ids[row]} {batch.seeds and batch.seeds[row]}")
        if context.prompt:
            self.require_prompt(context.prompt, num_samples, num_tokens)
        if self.training:
            context = self.prompter.draw(context.prompt, text, self.lexicon, random)
        if context.hotwords:
            needed = len(self.prompter.lines(context)) + self._num_positions(num_samples, num_tokens)
            context = context if needed <= self._room else context._replace(hotwords=())
        if not self.link:
            return self._splice(self.llm.frame_inputs(cast(_Speech, speech).frames), context)
        slots = self.link.hear(*speech, context, Search().hotword_weight) if speech else slots_of(text)
        if self.training:
            slots = mishear(slots, self.spec.ctc_link.noise, self.lexicon, context, random)
        room = self._room - len(self.prompter.lines(context)) - num_tokens
        heard = self.link(slots, self.llm, self.frame_norm, speech.frames if speech else None, room)
        return self._splice(heard, context)

    def _decoder(
        self, inputs: Padded, rows: Sequence[_Speech], search: Search, prompts: Prompts
    ) -> DecoderOutput:
        starts, caps = [], self.cap(inputs.lengths / self.encoder.sample_rate).tolist()
        for row, (speech, own) in enumerate(zip(rows, prompts, strict=True)):
            context = Context(own if search.prompt is None else search.prompt, search.hotwords)
            if self.link:
                slots = self.link.hear(*speech, context, search.hotword_weight)
                listed = nearest(search.hotwords, slots, self.spec.prompt.hotwords.most)
                context = context._replace(hotwords=listed)
                heard = self.link(slots, self.llm, self.frame_norm, speech.frames, self._room // 2)
                caps[row] = min(caps[row], _CAP_FACTOR * len(heard) + _CAP_SLACK)
            else:
                heard = self.llm.frame_inputs(speech.frames)
            length = len(self.prompter.lines(context))
            room = self._room - length - len(heard)
            if length and room < (len(heard) if self.link else 1):
                raise HarkenError(
                    f"A prompt of {length} tokens, with any hot words, leaves no room for the speech in the "
                    f"LLM's {self.llm.context} positions. Shorten it."
                )
            # A clip with no frame says nothing, nor does one in which the CTC link hears no word.
            caps[row] = max(0, min(caps[row], room)) if len(heard) else 0
            starts.append(self._splice(heard, context))
        return DecoderOutput(partial(CausalLmScorer, self.llm, starts), caps, self.prompt.end, per_token=True)

    def _checked(self, found: NBest, speech: _Speech, search: Search) -> NBest:
        """With what the CTC head has to say of the best text: its faults, and its times."""
        if not self.head or speech.log_probs is None:
            return found
        (best, *others), heard = found, Heard.of(speech.log_probs.numpy(), self.head.pieces)
        if self.spec.ctc_check != "none" and (fault := heard.fault(self._tokenizer.decode(best.tokens))):
            best = replace(best, flags=(*best.flags, fault))
            if self.spec.ctc_check == "replace":
                tokens = tuple(self._tokenizer.encode(heard.text))
                best = Hypothesis(tokens, best.score, (fault, "replaced"), confidence=heard.confidence)
        if search.timestamps:
            parts = list(self._tokenizer.whole_characters(best.tokens))
            timed = zip(heard.spans([text for text, _ in parts]), parts, strict=True)
            best = replace(best, spans=tuple(span for span, (_, places) in timed for _ in places))
        return [best, *others]


def _by_row(audio: Padded, log_probs: Padded | None) -> list[_Speech]:
    on_host = (
        log_probs.with_data(log_probs.data.detach()).to("cpu").rows() if log_probs else [None] * len(audio)
    )
    return [_Speech(*parts) for parts in zip(audio.rows(), on_host, strict=True)]
