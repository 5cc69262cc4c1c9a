"""Train end-to-end speech recognisers on your own speech."""

from typing import TYPE_CHECKING

from harken.errors import HarkenError

if TYPE_CHECKING:
    from os import PathLike

    from harken.inference.recognizer import Recognizer

__all__ = ["HarkenError", "load"]


def load(model: "str | PathLike[str]", device: str = "auto") -> "Recognizer":
    """Open a model folder or a run folder. `device` is `auto`, `cpu`, `cuda` or `cuda:N`."""
    from harken.inference.recognizer import Recognizer  # Here, so that `import harken` does not load torch.

    return Recognizer.load(model, device)
