"""The text around SLAM-ASR's speech: templates, a row's own prompt, and hot words."""

import bisect
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from random import Random
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from harken.errors import HarkenError
from harken.spec import Spec
from harken.text.normalizers import fold_case_and_punctuation
from harken.text.tokenizers import PretrainedTokenizer
from harken.text.writing import split_units

AUDIO = "{audio}"

_COMMON_SHARE = 0.9  # Of running text. The words that make up the rest are the rare ones.
_LISTED_SHARE = 0.8  # Of a row's rare words, so that a word's absence from the list proves nothing.
_CAPITALISED_SHARE = 0.3  # Users write names with capitals, whatever the transcripts do.


class TemplateTokens(Spec):
    """Those around the audio."""

    before: tuple[NonNegativeInt, ...]
    after: tuple[NonNegativeInt, ...]


class PromptTokens(TemplateTokens):
    """They are worked out once, saved, and used in training and decoding alike."""

    end: NonNegativeInt
    """Closes the transcript."""
    others: tuple[TemplateTokens, ...] = ()
    """Those of `other_templates`."""


def _require_audio(template: str) -> str:
    if template.count(AUDIO) != 1:
        raise ValueError(f"{template!r} must hold {AUDIO} once, where the speech goes.")
    return template


_Template = Annotated[str, AfterValidator(_require_audio)]


class HotwordsSpec(Spec):
    share: float = Field(0.0, ge=0, le=1)
    """Of the training rows, those that get a list: most of their own rare words, among others."""
    most: PositiveInt = 20
    """The longest list in training."""
    label: str = "Words:"
    """What comes before the list."""


class PromptSpec(Spec):
    template: _Template = f"Speech:{AUDIO}\nTranscript:"
    other_templates: tuple[_Template, ...] = ()
    """A training row gets `template` or one of these, at random. Decoding uses `template`."""
    chat: bool = False
    """Whether the template is a user's turn in the LLM's chat template."""
    hotwords: HotwordsSpec = HotwordsSpec()

    def tokens(self, tokenizer: Any) -> PromptTokens:
        """`tokenizer` is the LLM's, from transformers."""
        if (end := tokenizer.eos_token_id) is None:
            raise HarkenError(f"{tokenizer.name_or_path} has no token to end a text with. Name another LLM.")
        first, *others = (self._tokens(each, tokenizer) for each in (self.template, *self.other_templates))
        return PromptTokens(before=first.before, after=first.after, end=end, others=tuple(others))

    def _tokens(self, template: str, tokenizer: Any) -> TemplateTokens:
        if other := re.search(r"\{\s*\w*\s*\}", template.replace(AUDIO, "")):
            raise HarkenError(
                f"Only {AUDIO} can be filled in a template of model.prompt, and not {other[0]}. Leave it "
                "out: a row's prompt, --prompt and hot words each get a line before the template."
            )
        before, after = self._text(template, tokenizer).split(AUDIO)
        # A chat template writes its own start token. Otherwise the tokenizer says whether there is one.
        starts = not self.chat and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        start = [tokenizer.bos_token_id] if starts else []
        before_ids = start + tokenizer.encode(before, add_special_tokens=False)
        # A transcript's first token brings its own space.
        after_ids = tokenizer.encode(after.rstrip(" "), add_special_tokens=False)
        if not (before_ids or after_ids):
            raise HarkenError(f"model.prompt's template {template!r} has no text. Add some after {AUDIO}.")
        return TemplateTokens(before=before_ids, after=after_ids)

    def _text(self, template: str, tokenizer: Any) -> str:
        if not self.chat:
            return template
        if not tokenizer.chat_template:
            raise HarkenError(f"{tokenizer.name_or_path} has no chat template. Set model.prompt.chat=false.")
        turn = [{"role": "user", "content": template}]
        return tokenizer.apply_chat_template(
            turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )


class Context(NamedTuple):
    """What the LLM is told about one clip."""

    prompt: str | None = None
    hotwords: Sequence[str] = ()
    template: int = 0
    """0 is `template`, and `other_templates` follow."""


class Lexicon:
    """The words of the training text, from which lists and mistakes are made up."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        counts = Counter(word for text in texts for word in plain_words(text))
        self.words = [word for word, _ in counts.most_common()]
        totals = list(accumulate(counts[word] for word in self.words))
        num_common = bisect.bisect_left(totals, _COMMON_SHARE * counts.total()) + 1
        self._common, self.rare = set(self.words[:num_common]), self.words[num_common:]

    def rare_words(self, text: str) -> list[str]:
        return [word for word in dict.fromkeys(plain_words(text)) if word not in self._common]

    def list_for(self, text: str, length: int, random: Random) -> list[str]:
        """Most of the rare words of `text`, shuffled among distractors."""
        own = self.rare_words(text)
        listed = [word for word in own if random.random() < _LISTED_SHARE]
        others = [word for word in random.sample(self.rare, min(length, len(self.rare))) if word not in own]
        listed = [*listed, *others][:length]
        random.shuffle(listed)
        return listed


class Prompter:
    """The one builder of the tokens around the speech, for training and for decoding."""

    def __init__(
        self, spec: PromptSpec, tokens: PromptTokens, tokenizer: PretrainedTokenizer, own_tokenizer: Any
    ) -> None:
        """`own_tokenizer` is the one from transformers, which reads the control tokens of a template."""
        self._spec, self._tokenizer = spec, tokenizer
        self._templates = [tokens, *tokens.others]
        openings = (text.partition(AUDIO)[0] for text in (spec.template, *spec.other_templates))
        self._opening_lengths = [len(own_tokenizer.encode(it, add_special_tokens=False)) for it in openings]
        self.highest_id = max(max(*each.before, *each.after, tokens.end, 0) for each in self._templates)
        self.length = max(len(each.before) + len(each.after) for each in self._templates)
        """That of the longest template."""

    def draw(self, prompt: str | None, text: str, lexicon: Lexicon, random: Random) -> Context:
        """For a training row."""
        spec, hotwords = self._spec.hotwords, []
        if random.random() < spec.share:
            hotwords = lexicon.list_for(text, random.randint(1, spec.most), random)
            hotwords = [w.capitalize() if random.random() < _CAPITALISED_SHARE else w for w in hotwords]
        return Context(prompt, hotwords, random.randrange(len(self._templates)))

    def lines(self, context: Context) -> list[int]:
        """The prompt and the hot words. They are users' text, so nothing in them is a control token."""
        listed = context.hotwords and f"{self._spec.hotwords.label} {', '.join(context.hotwords)}"
        text = "".join(f"{line}\n" for line in (context.prompt, listed) if line)
        return self._tokenizer.encode_plainly(text) if text else []

    def around(self, context: Context) -> tuple[list[int], list[int]]:
        """The lines go before the template's own text, and after any start token or chat header."""
        template = self._templates[context.template]
        before = list(template.before)
        if lines := self.lines(context):
            place = max(0, len(before) - self._opening_lengths[context.template])
            before[place:place] = lines
        return before, list(template.after)


def plain_words(text: str) -> list[str]:
    return split_units(fold_case_and_punctuation(text))
