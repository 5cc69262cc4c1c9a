"""Named normalisers. Training text and scoring each have their own."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self, get_args

import yaml
from pydantic import field_validator, model_validator

from harken.errors import HarkenError, suggest
from harken.spec import Spec
from harken.text.folding import fold_case_and_punctuation, fold_typography
from harken.text.replacements import replacer
from harken.text.writing import collapse_spaces

Name = Literal["none", "default", "whisper_english"]
NAMES: tuple[str, ...] = get_args(Name)


class Normalizer(Spec):
    """The user's `replacements`, then the rules called `name`. The result has single spaces between words."""

    name: Name = "default"
    replacements: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, values: Any) -> Any:
        return {"name": values} if isinstance(values, str) else values

    @field_validator("name", mode="before")
    @classmethod
    def _suggest_name(cls, name: Any) -> Any:
        if name not in NAMES:
            raise ValueError(f"there is no normaliser '{name}'. {suggest(str(name), NAMES)}")
        return name

    @field_validator("replacements")
    @classmethod
    def _refuse_blank_keys(cls, replacements: dict[str, str]) -> dict[str, str]:
        for key, value in replacements.items():
            if not fold_typography(key).strip():
                raise ValueError(f"the key for {value!r} is blank. Give the text to replace.")
        return replacements

    @classmethod
    def named(cls, name: str, replacements_file: Path | None = None) -> Self:
        """The normaliser that `--normalizer` and `--replacements` describe."""
        plain = cls.parse(name, "--normalizer")
        if replacements_file is None:
            return plain
        return cls.parse({"name": name, "replacements": _read_map(replacements_file)}, str(replacements_file))

    @property
    def label(self) -> str:
        """The name, with a digest of any replacements: scores are comparable when their labels are equal."""
        if not self.replacements:
            return self.name
        digest = hashlib.sha256(json.dumps(self.replacements, sort_keys=True).encode()).hexdigest()
        return f"{self.name}+replacements:{digest[:8]}"

    def __call__(self, text: str) -> str:
        text = self._tidy(text)
        if self.replacements:
            text = self._tidy(self._replace(text))
        if self.name == "default":
            return fold_case_and_punctuation(text)
        if self.name == "whisper_english":
            return collapse_spaces(_whisper_english()(text))
        return text

    def _tidy(self, text: str) -> str:
        return collapse_spaces(fold_typography(text) if self.name == "default" else text)

    def _replace(self, text: str) -> str:
        pairs = tuple((self._tidy(key), value) for key, value in self.replacements.items())
        return replacer(pairs, fold_case=self.name != "none")(text)


@cache
def _whisper_english() -> Callable[[str], str]:
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    # The British-American map behind published figures: `normalizer.json` of openai/whisper-tiny at
    # revision 169d4a4, unchanged (OpenAI, Apache-2.0). transformers has the rules but not the map.
    spellings = Path(__file__).with_name("whisper_spellings.json").read_bytes()
    return EnglishTextNormalizer(json.loads(spellings))


def _read_map(path: Path) -> Any:
    remedy = 'Write a JSON or YAML map, as in {"ok": "okay"}.'
    content = path.read_bytes()
    try:
        try:
            values = json.loads(content)
        except ValueError:
            values = yaml.load(content, yaml.BaseLoader)  # With this loader `no` and `007` stay text.
    except (yaml.YAMLError, RecursionError) as error:
        cause = collapse_spaces(str(error))
        raise HarkenError(f"{path}: the replacements cannot be read: {cause}. {remedy}") from None
    if not isinstance(values, dict):
        raise HarkenError(f"{path}: the file holds no map of replacements. {remedy}")
    return values
