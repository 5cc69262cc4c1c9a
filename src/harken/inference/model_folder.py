"""A saved model: `model.json`, `model.safetensors` and the tokenizer. It is data, and runs no code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
from safetensors import SafetensorError

from harken.errors import HarkenError
from harken.files import replacing
from harken.models import Architecture, Model
from harken.text.tokenizers import Tokenizer, load_tokenizer

FORMAT_VERSION = 1
_DESCRIPTION = "model.json"
_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class SavedModel:
    architecture: Architecture
    tokenizer: Tokenizer
    model: Model

    def save(self, folder: Path) -> None:
        description = {"format_version": FORMAT_VERSION, **self.architecture.model_dump(mode="json")}
        # Copies, because safetensors refuses weights that share memory, as an LSTM's do on a GPU.
        weights = {name: value.cpu().contiguous().clone() for name, value in self.model.state_dict().items()}
        with replacing(folder) as draft:
            draft.mkdir()
            (draft / _DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
            (draft / _WEIGHTS).write_bytes(safetensors.torch.save(weights))
            self.tokenizer.save(draft)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a model folder, or the one in a run folder. The model is on the host, in evaluation mode."""
        folder = _find(path)
        architecture = _read_description(folder / _DESCRIPTION)
        tokenizer = load_tokenizer(folder)
        model = architecture.build(tokenizer).eval()
        try:
            model.load_state_dict(safetensors.torch.load_file(folder / _WEIGHTS))
        except (OSError, RuntimeError, SafetensorError) as error:
            cause = " ".join(str(error).split())[:300]
            raise HarkenError(
                f"{folder / _WEIGHTS} is damaged, or does not belong with {_DESCRIPTION} and the tokenizer: "
                f"{cause}\nCopy the whole model folder again."
            ) from None
        return cls(architecture, tokenizer, model)


def _find(path: Path) -> Path:
    for folder in (path, path / "model"):
        if (folder / _DESCRIPTION).is_file():
            return folder
    if (path / "config.yaml").is_file():
        raise HarkenError(f"The run {path} has no model yet. It saves one at its first validation.")
    fault = f"holds no {_DESCRIPTION}" if path.exists() else "does not exist"
    raise HarkenError(
        f"{path} {fault}. Give a run folder, such as runs/ctc_conformer/demo, or a model folder."
    )


def _read_description(file: Path) -> Architecture:
    try:
        description = json.loads(file.read_text(encoding="utf-8-sig"))
        version = description.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise HarkenError(f"{file} is not JSON with a format_version. Copy the model folder again.") from None
    if version != FORMAT_VERSION:
        raise HarkenError(
            f"{file} has format_version {version!r}, and this Harken reads {FORMAT_VERSION}. Upgrade Harken."
        )
    return Architecture.parse(description, place=str(file))
