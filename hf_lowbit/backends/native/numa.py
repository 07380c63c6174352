"""Spreads memory over NUMA nodes, so that threads on all of them read it with the bandwidth of all."""

import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

NODES = Path("/sys/devices/system/node")
MOST_NODES = 1024
MPOL_DEFAULT, MPOL_F_MEMS_ALLOWED, MPOL_MF_MOVE = 0, 4, 2
PAGES_IN_A_CALL = 1 << 16
# The C library has no functions for these, and libnuma is seldom installed.
_SYSTEM_CALLS = {
    "x86_64": {"get_mempolicy": 239, "move_pages": 279},
    "aarch64": {"get_mempolicy": 236, "move_pages": 239},
}


def _call(name: str, *arguments: int) -> bool:
    """False where the system has no such call or forbids it, as containers often do."""
    numbers = _SYSTEM_CALLS.get(platform.machine()) if sys.platform == "linux" else None
    return numbers is not None and ctypes.CDLL(None).syscall(*map(ctypes.c_long, (numbers[name], *arguments))) >= 0


def usable_nodes() -> list[int]:
    """Those whose memory and processors this process may both use; none if the user has set a memory policy."""
    mode, allowed = ctypes.c_int(), np.zeros(MOST_NODES // 8, np.uint8)
    if not _call("get_mempolicy", ctypes.addressof(mode), 0, 0, 0, 0) or mode.value != MPOL_DEFAULT:
        return []
    _call("get_mempolicy", 0, allowed.ctypes.data, MOST_NODES, 0, MPOL_F_MEMS_ALLOWED)
    nodes, cpus = np.flatnonzero(np.unpackbits(allowed, bitorder="little")).tolist(), os.sched_getaffinity(0)
    return [node for node in nodes if any((NODES / f"node{node}" / f"cpu{cpu}").exists() for cpu in cpus)]


def interleave(start: int, end: int, nodes: Sequence[int], stripe: int) -> int:
    """Moves each `stripe` of these addresses to the next node. Returns how many pages are then where they belong.

    `mbind` would not do: it leaves the pages that exist already, and a file's pages do not heed it.
    """
    placed, step = 0, PAGES_IN_A_CALL * mmap.PAGESIZE
    for first in range(start, end, step):
        pages = np.arange(first, min(first + step, end), mmap.PAGESIZE)
        # A file's page can be moved only once it has been read.
        np.frombuffer((ctypes.c_char * (pages[-1] + 1 - first)).from_address(first), np.uint8)[:: mmap.PAGESIZE].max()
        wanted = np.array(nodes, np.int32)[pages // stripe % len(nodes)]
        found = np.full_like(wanted, -1)
        if not _call("move_pages", 0, len(pages), *(one.ctypes.data for one in (pages, wanted, found)), MPOL_MF_MOVE):
            break
        placed += int((found == wanted).sum())
    return placed
