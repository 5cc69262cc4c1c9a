"""The machine at hand: its devices, their precision and strategy, and running out of their memory."""

import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Self

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy

from harken.config.experiment import Experiment, TrainerSpec
from harken.data.spec import DataSpec
from harken.errors import HarkenError
from harken.training.distributed.fsdp import ShardedStrategy
from harken.training.distributed.launch import Launch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    accelerator: Literal["cpu", "cuda"]
    precision: str
    launch: Launch

    @classmethod
    def of(cls, spec: TrainerSpec) -> Self:
        on_gpu = spec.accelerator != "cpu" and _has_gpu()
        if spec.accelerator in ("gpu", "cuda") and not on_gpu:
            raise HarkenError(
                f"trainer.accelerator={spec.accelerator}, but torch {torch.__version__} finds no GPU. "
                "Check `nvidia-smi`, or set trainer.accelerator=cpu."
            )
        launch = Launch.of(spec, on_gpu)
        try:
            (CUDAAccelerator if on_gpu else CPUAccelerator).parse_devices(launch.devices)  # type: ignore[arg-type]
        except (MisconfigurationException, ValueError, TypeError) as error:
            remedy = "\nEach task must see all of its node's GPUs. Use --gres, and not --gpus-per-task."
            raise HarkenError(
                f"This machine cannot run trainer.devices={launch.devices}: {error}"
                + (remedy if "SLURM_STEP_NUM_TASKS" in os.environ else "")
            ) from None
        return cls("cuda" if on_gpu else "cpu", _precision(spec, on_gpu), launch)

    @property
    def own_devices(self) -> list[str]:
        """Those of this process before training starts: all of the node's, unless each has a process."""
        devices, environment = self.launch.devices, self.launch.environment
        indices = devices if isinstance(devices, list) else list(range(devices))
        if environment.creates_processes_externally:
            indices = [indices[environment.local_rank()]]
        return [f"cuda:{index}" for index in indices] if self.accelerator == "cuda" else ["cpu"]

    def trainer_arguments(self, experiment: Experiment, checkpoint_io: CheckpointIO) -> dict[str, Any]:
        return {
            "accelerator": self.accelerator,
            "devices": self.launch.devices,
            "num_nodes": self.launch.num_nodes,
            "precision": self.precision,
            "strategy": self._strategy(experiment),
            "plugins": [checkpoint_io, self.launch.environment],
        }

    def is_one_cpu_process(self, data: DataSpec) -> bool:
        return self.accelerator == "cpu" and self.launch.world_size == 1 and data.num_workers in (0, "auto")

    def _strategy(self, experiment: Experiment) -> Strategy | str:
        spec = experiment.trainer
        timeout = timedelta(minutes=spec.timeout_minutes)
        if spec.strategy == "auto" and self.launch.world_size == 1:
            return "auto"
        if spec.strategy in ("fsdp", "fsdp2"):
            return ShardedStrategy(timeout=timeout)
        # Otherwise DDP waits for the gradient of every trainable weight.
        find_unused = experiment.skips_weights or spec.strategy == "ddp_find_unused_parameters_true"
        return DDPStrategy(timeout=timeout, find_unused_parameters=find_unused)


def _precision(spec: TrainerSpec, on_gpu: bool) -> str:
    if spec.precision != "auto":
        bits = str(spec.precision).partition("-")[0]
        return "32-true" if bits == "32" else f"{bits}-mixed"
    if not on_gpu:
        return "32-true"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16-mixed"
    return "32-true" if spec.strategy.startswith("fsdp") else "16-mixed"  # FSDP does not scale fp16 losses.


def _has_gpu() -> bool:
    """A GPU that torch cannot use is an error, where a run on the CPU would take weeks and say nothing."""
    remedy = "or set trainer.accelerator=cpu."
    torch_build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda}"
    if not torch.cuda.is_available():
        if torch.cuda.device_count():  # It asks the driver's own library, which answers whatever its age.
            raise HarkenError(
                f"This machine has a GPU, but {torch_build}, cannot start it. Its driver may be too old. "
                f"Update that, install a torch for the CUDA version that `nvidia-smi` shows, {remedy}"
            )
        if not torch.version.cuda and shutil.which("nvidia-smi"):
            log.warning(f"This machine has an NVIDIA driver, but torch {torch.__version__} lacks CUDA.")
        return False
    built_for = map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list())))
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < min(built_for, default=0):
        raise HarkenError(
            f"The {torch.cuda.get_device_name()} is too old for {torch_build}. "
            f"Install a torch for an earlier CUDA, {remedy}"
        )
    return True


class BatchTooLarge(HarkenError):
    """A smaller batch might fit."""


@contextmanager
def explaining_memory(ids: Sequence[str], device_seconds: float) -> Iterator[None]:
    """Turn running out of memory into a message that names the setting to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)):
            raise
        if not ids:
            raise HarkenError(
                "Out of memory for the optimizer's state, before any batch. Train fewer weights, as with "
                "LoRA, choose a smaller size, or shard the model with trainer.strategy=fsdp."
            ) from None
        if len(ids) > 1:
            raise BatchTooLarge(
                f"Out of memory on a batch of {len(ids)} clips. Lower batch.device_seconds, now "
                f"{device_seconds:.0f}; that does not change the experiment."
            ) from None
        raise HarkenError(
            f"Out of memory on the single clip '{ids[0]}', so a lower batch.device_seconds cannot help. "
            "Split the clip, set data.max_seconds below its duration, or choose a smaller size."
        ) from None
