"""Sets up the process and Lightning's trainer for the machine at hand."""

import ctypes
import logging
import platform
import warnings
from pathlib import Path
from typing import Literal

import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from harken.errors import HarkenError
from harken.training.checkpoints import AtomicCheckpointIO
from harken.training.experiment import TrainerSpec

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """glibc gives large blocks back at once, so each step would fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def build_trainer(spec: TrainerSpec, folder: Path, *, skips_weights: bool) -> Trainer:
    _quieten_lightning()
    on_gpu = torch.cuda.is_available() if spec.accelerator == "auto" else spec.accelerator != "cpu"
    if on_gpu and not torch.cuda.is_available():
        raise HarkenError(
            f"trainer.accelerator={spec.accelerator}, but torch {torch.__version__} finds no GPU. "
            "Check `nvidia-smi`, or set trainer.accelerator=cpu."
        )
    try:
        return Trainer(
            accelerator="cuda" if on_gpu else "cpu",
            devices=list(spec.devices) if isinstance(spec.devices, tuple) else spec.devices,
            num_nodes=spec.num_nodes,
            strategy=_strategy(spec, on_gpu, skips_weights),
            precision=_default_precision(on_gpu) if spec.precision == "auto" else spec.precision,
            logger=TensorBoardLogger(folder, name="tensorboard", version="", default_hp_metric=False),
            plugins=[AtomicCheckpointIO()],
            default_root_dir=folder,
            max_epochs=1,  # The loader walks the whole plan once.
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_autolog_hparams=False,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise HarkenError(f"This machine cannot run trainer.devices={spec.devices}: {error}") from None


def _strategy(spec: TrainerSpec, on_gpu: bool, skips_weights: bool) -> str:
    """Plain DDP waits for the gradient of every trainable weight."""
    if isinstance(spec.devices, tuple):
        num_devices = len(spec.devices)
    else:
        all_devices = torch.cuda.device_count() if on_gpu else 1
        num_devices = all_devices if spec.devices in ("auto", -1) else int(spec.devices)
    parallel = spec.strategy != "auto" or num_devices * spec.num_nodes > 1
    return "ddp_find_unused_parameters_true" if parallel and skips_weights else spec.strategy


def _default_precision(on_gpu: bool) -> Literal["32-true", "bf16-mixed", "16-mixed"]:
    if not on_gpu:
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def _quieten_lightning() -> None:
    """Its banners and tips concern choices that Harken has made for the user."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    warnings.filterwarnings("ignore", message="Total length of|.*is supported for historical reasons")
