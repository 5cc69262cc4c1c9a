"""Whisper's start tokens. One builder serves training and decoding."""

from dataclasses import dataclass
from typing import Any, Self

from harken.errors import HarkenError, suggest


@dataclass(frozen=True)
class StartTokens:
    start: int
    languages: dict[str, int]
    """By code. An English-only model has none, and no tasks."""
    tasks: dict[str, int]
    no_timestamps: int
    stand_in: str | None

    @classmethod
    def of(cls, config: Any, source: str, stand_in: str | None) -> Self:
        """`config` is the model's generation config."""
        if getattr(config, "no_timestamps_token_id", None) is None:
            raise HarkenError(
                f"{source} does not say which its start tokens are. Copy generation_config.json into it from "
                "the Whisper model that it was made from."
            )
        multilingual = getattr(config, "is_multilingual", False)
        languages = (
            {name.strip("<|>"): token for name, token in config.lang_to_id.items()} if multilingual else {}
        )
        tasks = config.task_to_id if multilingual else {}
        tokens = cls(config.decoder_start_token_id, languages, tasks, config.no_timestamps_token_id, stand_in)
        if stand_in and not tokens._known(stand_in):
            raise HarkenError(
                f"model.stand_in_language must be one that Whisper has. {tokens._remedy(stand_in)}"
            )
        return tokens

    def __len__(self) -> int:
        return 4 if self.languages else 2

    def build(self, language: str, task: str) -> list[int]:
        code = self.code(language)
        if self.languages:
            return [self.start, self.languages[code], self.tasks[task], self.no_timestamps]
        if task != "transcribe":
            raise HarkenError(f"An English-only Whisper cannot {task}. Name a multilingual one.")
        return [self.start, self.no_timestamps]

    def code(self, language: str) -> str:
        """Whisper's code for a name such as `fr`, `pt-BR` or `French`."""
        if code := self._known(language) or (self.stand_in and self._known(self.stand_in)):
            return code
        raise HarkenError(
            f"This Whisper has no language '{language}'. {self._remedy(language)} To teach it a new one "
            "under the token of a related language, train with model.stand_in_language=CODE."
        )

    def _known(self, language: str) -> str | None:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        name = language.strip().lower()
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        return code if code in (self.languages or ["en"]) else None

    def _remedy(self, language: str) -> str:
        return suggest(language, self.languages or ["en"])
