"""TensorBoard, and one more of Lightning's loggers if it is asked for."""

from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import loggers
from pydantic import Field

from harken.errors import HarkenError
from harken.spec import Spec

_CLASSES = {"csv": "CSVLogger", "wandb": "WandbLogger", "mlflow": "MLFlowLogger", "comet": "CometLogger"}


class LoggerSpec(Spec):
    kind: Literal["tensorboard", "csv", "wandb", "mlflow", "comet"] = "tensorboard"
    options: dict[str, Any] = Field(default_factory=dict)
    """Arguments for Lightning's class."""

    def build(self, folder: Path) -> list[loggers.Logger]:
        board = loggers.TensorBoardLogger(folder, name="tensorboard", version="", default_hp_metric=False)
        if self.kind == "tensorboard":
            return [board]
        place = {"save_dir": str(folder)} if self.kind in ("csv", "wandb") else {}
        try:
            return [board, getattr(loggers, _CLASSES[self.kind])(**place | self.options)]
        except ImportError as error:
            raise HarkenError(f"logger={self.kind} needs its own package: {error}") from None
        except TypeError as error:
            raise HarkenError(f"logger.options: {error}. See Lightning's {_CLASSES[self.kind]}.") from None
