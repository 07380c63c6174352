"""What this machine offers the GPU back ends: its devices, the two libraries and a compiler."""

import functools
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import torch

CACHE_VARIABLE = "HF_LOWBIT_CACHE"
BITBLAS_BITS = (2, 4)
"""It has no 3-bit type, and its 8-bit kernel crashes the process."""
BITBLAS_CAPABILITIES = ((7, 0), (8, 9))
"""On anything newer its build fails without an error."""
TRITON_CAPABILITY = (7, 0)


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    is_amd: bool = False

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton uses them, which it does not on Volta and Turing."""
        return self.is_amd or self.capability >= (8, 0)


class Obstacle(NamedTuple):
    problem: str
    remedy: str | None = None


@functools.cache
def describe(device: torch.device) -> Gpu | None:
    """The CUDA or ROCm GPU behind a device, or `None` if it is something else."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.name, (found.major, found.minor), found.multi_processor_count, torch.version.hip is not None)


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def is_interpreted(device: torch.device) -> bool:
    """Whether Triton's interpreter runs the kernels on this device, as it does in tests."""
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"


def find_nvcc() -> str | None:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    folders = [os.environ.get("PATH", ""), *(os.path.join(home, "bin") for home in homes if home)]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def cache_folder() -> Path:
    """Holds built BitBLAS operators and the measurements of `hf-lowbit bench --tune`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hf_lowbit"
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser().absolute()


def triton_obstacle(gpu: Gpu | None) -> Obstacle | None:
    """What keeps Triton from serving on this GPU. With no GPU given, only the installation is judged."""
    if gpu is not None and not gpu.is_amd and gpu.capability < TRITON_CAPABILITY:
        return Obstacle("it needs sm_70 or newer, not sm_{}{}".format(*gpu.capability))
    if not is_installed("triton"):
        package = "triton-windows" if sys.platform == "win32" else "triton"
        return Obstacle("Triton is not installed", f"pip install {package}")
    return None


def bitblas_obstacle(gpu: Gpu) -> Obstacle | None:
    """What keeps BitBLAS from serving any layer on this GPU."""
    oldest, newest = BITBLAS_CAPABILITIES
    if gpu.is_amd:
        return Obstacle("it needs an NVIDIA GPU")
    if not oldest <= gpu.capability <= newest:
        return Obstacle("it builds for sm_70 to sm_89, not sm_{}{}".format(*gpu.capability))
    if not is_installed("bitblas"):
        return Obstacle("BitBLAS is not installed", 'install the "bitblas" extra of hf_lowbit')
    if find_nvcc() is None:
        return Obstacle("nvcc was not found", "install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME")
    # The input transform on either side of its product is a Triton kernel.
    return triton_obstacle(gpu)


def bitblas_could_serve(compute_capability: tuple[int, int] | None, bits: int) -> bool:
    """Whether BitBLAS, as installed here, would run float16 layers of this width on such an NVIDIA GPU."""
    if compute_capability is None or bits not in BITBLAS_BITS or torch.version.hip is not None:
        return False
    major, minor = compute_capability
    return bitblas_obstacle(Gpu("", (major, minor), 1)) is None
