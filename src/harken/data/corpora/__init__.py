"""Corpora known by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from harken.data.corpora.an4 import locate_an4
from harken.data.corpora.librispeech import PARTS, locate_librispeech
from harken.errors import HarkenError, suggest
from harken.files import expand_home

__all__ = ["locate"]


def _locate_demo(root: Path | None) -> dict[str, Path]:
    folder = root or Path(__file__).parent / "demo"
    found = {split: folder / f"{split}.jsonl" for split in ("train", "dev", "test")}
    if missing := [path.name for path in found.values() if not path.is_file()]:
        remedy = "The demo ships with Harken, so leave data.root out." if root else "Install Harken again."
        raise HarkenError(f"{folder} lacks the synthetic demo's {', '.join(missing)}. {remedy}")
    return found


_CORPORA: dict[str, Callable[[Path | None], dict[str, Path]]] = {"an4": locate_an4, "demo": _locate_demo}
_CORPORA |= {name: partial(locate_librispeech, name) for name in PARTS}


def locate(name: str, root: Path | None = None) -> dict[str, Path]:
    """The corpus's parts, each named for its split. Without a `root` it may be downloaded."""
    if name not in _CORPORA:
        raise HarkenError(f"There is no corpus named '{name}'. {suggest(name, _CORPORA)}")
    return _CORPORA[name](expand_home(root).absolute() if root else None)
