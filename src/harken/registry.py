"""Finds the spec class for a `kind`, among Harken's own and those of plug-ins."""

import importlib
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any, Generic, TypeVar

from harken.errors import HarkenError, suggest
from harken.spec import Spec

S = TypeVar("S", bound=Spec)
C = TypeVar("C", bound=Spec)


class Registry(Generic[S]):
    """The kinds of one sort of component."""

    def __init__(self, noun: str, default: str | None = None) -> None:
        self._noun, self._default = noun, default
        self._specs: dict[str, Any] = {}

    def register(self, spec_class: type[C]) -> type[C]:
        """Class decorator: file a spec under the default value of its `kind` field."""
        kind = spec_class.model_fields["kind"].default
        if self._specs.setdefault(kind, spec_class) is not spec_class:
            raise HarkenError(
                f"Two {self._noun}s are named '{kind}'. Give {spec_class.__name__} another kind."
            )
        return spec_class

    def kinds(self) -> dict[str, type[S]]:
        _load_installed_plugins()
        return dict(self._specs)

    def validate(self, values: Any) -> S:
        """The spec that `values` describe. Use it as a pydantic `BeforeValidator` on a field of this sort."""
        if isinstance(values, Spec):
            values = values.model_dump()
        kind = str(values.get("kind", self._default) if isinstance(values, Mapping) else values)
        kinds = self._specs if kind in self._specs else self.kinds()
        if kind not in kinds:
            raise ValueError(
                f"there is no {self._noun} of kind '{kind}'. {suggest(kind, kinds)} "
                "If it comes from a plug-in, install or import that first."
            )
        return kinds[kind].model_validate(values if isinstance(values, Mapping) else {})


def load_plugins(modules: Iterable[str]) -> None:
    """Import modules that register kinds."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise HarkenError(
                f"The plug-in '{module}' cannot be imported: {error}. Install it, or put it on PYTHONPATH."
            ) from None


@cache
def _load_installed_plugins() -> None:
    load_plugins(entry.module for entry in entry_points(group="harken.plugins"))
