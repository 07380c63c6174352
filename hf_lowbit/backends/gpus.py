"""A GPU, present or described, and what this machine offers the back ends that run on one."""

import dataclasses
import functools
import importlib.util
import numbers
import os
import re
import reprlib
import shutil
from pathlib import Path
from typing import Any

import torch

from hf_lowbit.pickles import PickledByName

CACHE_VARIABLE = "HF_LOWBIT_CACHE"
CAPABILITY_LIMIT = 30
"""From here up a number is an `sm_` number that lacks its point, and 75 must not pass for more than 8.0."""


@dataclasses.dataclass(frozen=True)
class Gpu(PickledByName):
    name: str
    memory: int
    """Bytes: those that are free, in a `Hardware`."""
    compute_capability: float
    bandwidth: int | None = None
    """Bytes a second."""
    multiprocessors: int = 0
    """Known only of a GPU that is present."""
    is_amd: bool = False

    @property
    def architecture(self) -> str:
        return f"sm_{round(10 * self.compute_capability)}"

    def to_dict(self) -> dict[str, Any]:
        """The form of a GPU in a hardware file."""
        return {field: getattr(self, field) for field in ("name", "memory", "compute_capability", "bandwidth")}


@functools.cache
def describe(device: torch.device) -> Gpu | None:
    """The CUDA or ROCm GPU behind a device, or `None` if it is something else. It starts no CUDA context."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    found = torch.cuda.get_device_properties(device)
    # The clock is in kHz and the bus in bits, with two transfers a cycle.
    bandwidth = found.memory_clock_rate * 1000 * 2 * found.memory_bus_width // 8 or None
    capability, is_amd = float(f"{found.major}.{found.minor}"), torch.version.hip is not None
    return Gpu(found.name, found.total_memory, capability, bandwidth, found.multi_processor_count, is_amd)


INTERPRETER = Gpu("Triton's interpreter", 0, 8.0, multiprocessors=1)


def gpu_of(device: torch.device) -> Gpu:
    """For a device that a back end for GPUs has accepted."""
    return describe(device) or INTERPRETER


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def parse_capability(given: Any) -> float:
    """A compute capability from `8.6`, `"8.6"`, `(8, 6)` or `"sm_86"`."""
    value = given
    if isinstance(given, tuple | list) and len(given) == 2 and all(type(part) is int and part >= 0 for part in given):
        value = float(f"{given[0]}.{given[1]}")
    elif isinstance(given, str) and (match := re.fullmatch(r"sm_?(\d+)(\d)[af]?", given.strip().lower())):
        value = float(".".join(match.groups()))
    elif isinstance(given, str) and re.fullmatch(r"\d+(\.\d*)?", given.strip()):
        value = float(given)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < CAPABILITY_LIMIT:
        raise ValueError(
            f"compute capability must be a number from 0 to below {CAPABILITY_LIMIT}, such as 7.5 or (7, 5), "
            f"not {reprlib.repr(given)}"
        )
    return float(value)


def find_nvcc() -> str | None:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    folders = [os.environ.get("PATH", ""), *(os.path.join(home, "bin") for home in homes if home)]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def cache_folder() -> Path:
    """Holds what the back ends build, and the measurements of `hf-lowbit bench --tune`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hf_lowbit"
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser().absolute()
