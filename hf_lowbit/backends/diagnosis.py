"""Whether each back end can run on this machine, for `hf-lowbit doctor`."""

import torch

from hf_lowbit import native
from hf_lowbit.backends.gpu import system
from hf_lowbit.backends.gpu.system import Obstacle


def _without_gpu() -> Obstacle:
    if torch.version.cuda is None and torch.version.hip is None:
        return Obstacle("no GPU: this torch is a CPU build", "if the machine has a GPU, install a CUDA or ROCm torch")
    return Obstacle("no GPU is visible", "if the machine has one, check its driver and CUDA_VISIBLE_DEVICES")


def _cpu_obstacle() -> Obstacle | None:
    if (problem := native.load_error()) is not None:
        return Obstacle(problem, "reinstall hf_lowbit with a C++ compiler on PATH")
    return None


def diagnose() -> list[tuple[str, str | None, str | None]]:
    """`(name, problem, remedy)` for each back end, fastest first. One that can run has neither."""
    gpu = system.describe(torch.device("cuda"))
    obstacles = {
        "bitblas": _without_gpu() if gpu is None else system.bitblas_obstacle(gpu),
        "triton": _without_gpu() if gpu is None else system.triton_obstacle(gpu),
        "cpu": _cpu_obstacle(),
        "reference": None,
    }
    return [(name, None, None) if found is None else (name, *found) for name, found in obstacles.items()]
