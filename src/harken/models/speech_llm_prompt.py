"""The tokens around a speech LLM's audio, built one way for training and for decoding."""

import re
from collections.abc import Sequence
from functools import cache

from harken.errors import HarkenError
from harken.pretrained.source import Pretrained
from harken.pretrained.speech_llm import AUDIO, PROMPT
from harken.text.languages import language_code

_NO_LANGUAGE = "None"  # Qwen's word for it.


class ChatTokens:
    """Control tokens are read from the template alone, before the user's text is put in its place."""

    def __init__(self, source: Pretrained, template: str, language_header: tuple[str, str] | None) -> None:
        self._halves, self._header = template.split(AUDIO), language_header
        self._tokenizer = source.own_tokenizer()
        own = source.read("AutoTokenizer")
        self._added: dict[str, int] = own.get_added_vocab()
        longest_first = sorted(self._added, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        if own.eos_token_id is None:
            raise source.wrong_tokenizer("It has no token to end a text with.")
        self.end: int = own.eos_token_id
        if language_header and language_header[1] not in self._added:
            raise source.wrong_tokenizer(f"It lacks the token {language_header[1]}.")

    def around_audio(self, prompt: str) -> tuple[list[int], list[int]]:
        before, after = (self._encode(half, prompt) for half in self._halves)
        return before, after

    def header(self, language: str | None) -> list[int]:
        """What an answer in the language of this name starts with."""
        if not self._header:
            return []
        start, end = self._header
        return self._encode(start + PROMPT + end, language or _NO_LANGUAGE)

    def split_answer(self, tokens: Sequence[int]) -> tuple[str | None, tuple[int, ...]]:
        """The name in the header that the model wrote, if it wrote one, and the transcript."""
        if not self._header or (mark := self._added[self._header[1]]) not in tokens:
            return None, tuple(tokens)
        place = tokens.index(mark)
        name = self._tokenizer.decode(tokens[:place]).removeprefix(self._header[0])
        return name, tuple(tokens[place + 1 :])

    def _encode(self, template: str, text: str) -> list[int]:
        tokens = []
        for part in self._pattern.split(template):
            if part in self._added:
                tokens.append(self._added[part])
            else:
                tokens += self._tokenizer.encode_plainly(part.replace(PROMPT, text))
        return tokens


@cache
def find_language(text: str, known: tuple[str, ...]) -> tuple[str, str]:
    """The code and the English name for a code or a name. The code is one of `known` if it can be."""
    import langcodes

    if not (code := language_code(text.strip(), known)):
        raise HarkenError(f"There is no language '{text}'. Give a code such as de, or a name such as German.")
    return code, langcodes.Language.get(code).display_name()
