"""Imports what an optional extra installs."""

import importlib
from types import ModuleType

from harken.errors import HarkenError


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HarkenError(
            f"This needs Harken's '{extra}' extra, and {module} cannot be imported: {error}. "
            f"In Harken's checkout, run: pip install '.[{extra}]'"
        ) from None
