"""A machine as the planner sees it, and the profile of this one."""

import collections
import dataclasses
import os
import sys
from typing import Any

import psutil
import torch

from hf_lowbit.backends import gpus
from hf_lowbit.backends.gpus import Gpu
from hf_lowbit.pickles import PickledByName
from hf_lowbit.planning.machine import containers
from hf_lowbit.text.sizes import format_size

NOTABLE_INSTRUCTION_SETS = (
    *("avx2", "avx_vnni", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"),
    *("neon", "dot", "i8mm", "bf16", "sve"),
)


@dataclasses.dataclass(frozen=True)
class Hardware(PickledByName):
    cores: int
    instruction_sets: tuple[str, ...]
    memory: int
    """Bytes that are available."""
    gpus: tuple[Gpu, ...] = ()
    bandwidth: int | None = None
    """Of main memory, in bytes a second."""
    described: bool = False
    """It comes from a preset or a file, so nothing about it can be measured or imported here."""

    def to_dict(self) -> dict[str, Any]:
        """The form of a hardware file."""
        return {
            "cores": self.cores,
            "instruction_sets": list(self.instruction_sets),
            "memory": self.memory,
            "bandwidth": self.bandwidth,
            "gpus": [gpu.to_dict() for gpu in self.gpus],
        }

    def __str__(self) -> str:
        instructions = f" ({', '.join(self.instruction_sets)})" if self.instruction_sets else ""
        parts = [f"{self.cores} CPU core{'s' * (self.cores > 1)}{instructions}, {format_size(self.memory)} available"]
        for gpu, count in collections.Counter(self.gpus).items():
            parts.append(f"{count} x {gpu.name}, {format_size(gpu.memory)}, capability {gpu.compute_capability}")
        return "; ".join(parts)


def allowed_processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    allowed = allowed_processors()
    return min(allowed, psutil.cpu_count(logical=False) or allowed, containers.core_quota() or allowed)


def available_memory() -> int:
    available, left = psutil.virtual_memory().available, containers.memory_left()
    return available if left is None else min(available, left)


def swap_room() -> int:
    """Bytes beyond the available memory that the system would find, slowly, before it killed the process."""
    if containers.memory_left() is not None:
        return 0
    # macOS grows its swap on demand, so what is free now says little.
    return psutil.virtual_memory().total if sys.platform == "darwin" else psutil.swap_memory().free


def instruction_sets() -> tuple[str, ...]:
    present = torch.cpu.get_capabilities()
    return tuple(name for name in NOTABLE_INSTRUCTION_SETS if present.get(name))


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def local_gpu(index: int) -> Gpu:
    """Asking for a GPU's free memory starts a CUDA context on it, so ask only of those that will be used."""
    gpu = gpus.describe(torch.device("cuda", index))
    assert gpu is not None
    cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    return dataclasses.replace(gpu, memory=torch.cuda.mem_get_info(index)[0] + cached)


def this_machine(gpu_indices: list[int] | None = None) -> Hardware:
    """The profile of this machine as it is now, with all of its GPUs unless some are named."""
    indices = range(gpu_count()) if gpu_indices is None else gpu_indices
    return Hardware(usable_cores(), instruction_sets(), available_memory(), tuple(map(local_gpu, indices)))


def device_named(place: Any) -> torch.device | None:
    """The device for one value of a `device_map`, or `None` for the disk."""
    if place == "disk":
        return None
    if isinstance(place, int):
        accelerator = "cuda" if gpu_count() else getattr(torch.accelerator.current_accelerator(), "type", "cuda")
        return torch.device(accelerator, place)
    device = torch.device(place)
    if device.type == "cuda" and device.index is None and gpu_count():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


def gpus_used(device_map: Any) -> list[int]:
    """Indices of the GPUs that `from_pretrained` may use under this `device_map`."""
    if isinstance(device_map, str):
        return list(range(gpu_count()))
    devices = {device_named(place) for place in (device_map or {}).values()}
    wanted = sorted(device.index or 0 for device in devices if device is not None and device.type == "cuda")
    if wanted and wanted[-1] >= gpu_count():
        raise ValueError(f"device_map names cuda:{wanted[-1]}, and torch finds {gpu_count() or 'no'} GPUs here")
    return wanted
