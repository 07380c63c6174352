"""Whether each back end can run on this machine, for `hf-lowbit doctor`."""

import torch

from hf_lowbit.backends import gpus
from hf_lowbit.backends.base import Obstacle
from hf_lowbit.backends.selection import BACKENDS


def _without_gpu() -> Obstacle:
    if torch.version.cuda is None and torch.version.hip is None:
        return Obstacle("no GPU: this torch is a CPU build", "if the machine has a GPU, install a CUDA or ROCm torch")
    return Obstacle("no GPU is visible", "if the machine has one, check its driver and CUDA_VISIBLE_DEVICES")


def diagnose() -> list[tuple[str, str | None, str | None]]:
    """`(name, problem, remedy)` for each back end, fastest first. One that can run has neither."""
    gpu = gpus.describe(torch.device("cuda"))
    obstacles = {b.name: _without_gpu() if b.runs_on_gpu and gpu is None else b.obstacle(gpu) for b in BACKENDS}
    return [(name, None, None) if found is None else (name, *found) for name, found in obstacles.items()]
