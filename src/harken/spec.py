"""Typed, frozen settings, and the messages for wrong ones."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from harken.errors import HarkenError, suggest


class UnknownSetting(ValueError):
    def __init__(self, key: str, remedy: str) -> None:
        super().__init__(remedy)
        self.key = key


class Spec(BaseModel):
    """The settings of one component. They cannot change, and unknown keys are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise UnknownSetting(str(key), suggest(str(key), cls.model_fields))
        return values

    @classmethod
    def parse(cls, values: Any, place: str = "") -> Self:
        """Validate `values`, turning every fault into a line of one `HarkenError`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            prefix = f"{place}: " if place else ""
            raise HarkenError("\n".join(prefix + line for line in _explain(error))) from None


def _explain(error: ValidationError) -> Iterator[str]:
    for fault in error.errors():
        path = [str(part) for part in fault["loc"]]
        cause = fault.get("ctx", {}).get("error")
        if isinstance(cause, UnknownSetting):
            yield f"There is no setting '{'.'.join([*path, cause.key])}'. {cause}"
        elif cause is not None:
            yield f"{'.'.join(path)}: {cause}" if path else str(cause)
        elif fault["type"] == "missing":
            yield f"{'.'.join(path)} is not set. Give it a value."
        else:
            yield f"{'.'.join(path)}={fault['input']!r}: {fault['msg']}."
