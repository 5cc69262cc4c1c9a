"""Train end-to-end speech recognisers on your own speech."""

from typing import TYPE_CHECKING, Any

from harken.errors import HarkenError

if TYPE_CHECKING:
    from os import PathLike

    from harken.inference.recognizer import Recognizer

__all__ = ["HarkenError", "load"]


def load(model: "str | PathLike[str]", device: str = "auto", **search: Any) -> "Recognizer":
    """Open a model folder, a run folder, or a CTC or Whisper model from the Hugging Face hub.

    `device` is `auto`, `cpu`, `cuda` or `cuda:N`. `search` takes the decoding options, such as `beam=4`.
    """
    from harken.inference.recognizer import Recognizer  # Here, so that `import harken` does not load torch.

    return Recognizer.load(model, device, **search)
