"""Keeps torch's threads, which our CPU kernels run on, within a container's share of the processor."""

import os

import psutil
import torch

from hf_lowbit.planning.machine import containers
from hf_lowbit.planning.machine.hardware import allowed_processors

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def _is_torchs_own_count(threads: int) -> bool:
    """torch does not say whether it was told. Its builds count cores or processors, the host's or the allowed ones."""
    allowed, processors = allowed_processors(), psutil.cpu_count() or 1
    cores = psutil.cpu_count(logical=False) or processors
    return threads in (processors, cores, allowed, allowed * cores // processors)


def heed_core_quota() -> None:
    """Threads beyond the quota spend it waiting for each other. Runs on import, so any later choice wins."""
    quota, threads = containers.core_quota(), torch.get_num_threads()
    was_chosen = any(map(os.environ.get, THREAD_VARIABLES)) or not _is_torchs_own_count(threads)
    if quota is not None and quota < threads and not was_chosen:
        torch.set_num_threads(quota)
