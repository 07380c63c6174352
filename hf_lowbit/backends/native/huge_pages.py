"""Memory for packed weights. Streaming them through 4 KiB pages costs about a tenth of the bandwidth."""

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterable, Sequence

import torch

from hf_lowbit.backends.native import numa

HUGE_PAGE = 2 << 20
SMALLEST_SHARED, ARENA_BYTES = 64 << 10, 32 << 20


def _aligned_mapping(size: int) -> tuple[mmap.mmap, int]:
    """A mapping, and where in it `size` bytes start on a huge page."""
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    # The tail stays on small pages, so no memory is wasted.
    memory.madvise(mmap.MADV_HUGEPAGE, start, size // HUGE_PAGE * HUGE_PAGE)
    return memory, start


def _release(memory: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE, start, size)  # or Linux would fill the hole again
        memory.madvise(mmap.MADV_DONTNEED, start, size)


class _Arena:
    """Lays small tensors end to end, so that they share huge pages. Each gives its memory back when it dies."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.next = self.end = 0

    def take(self, size: int) -> memoryview:
        size += -size % mmap.PAGESIZE
        with self.lock:
            if self.next + size > self.end:
                self.memory, self.next = _aligned_mapping(ARENA_BYTES)
                self.end = self.next + ARENA_BYTES
            memory, start, self.next = self.memory, self.next, self.next + size
        part = memoryview(memory)[start : start + size]
        weakref.finalize(part, _release, memory, start, size).atexit = False
        return part


_arena = _Arena()


def on_huge_pages(empty: torch.Tensor) -> torch.Tensor:
    """An uninitialised CPU tensor like the given one, on huge pages where the system offers them."""
    if empty.nbytes < SMALLEST_SHARED or not hasattr(mmap, "MADV_HUGEPAGE"):
        return empty
    try:
        memory, start = (_arena.take(empty.nbytes), 0) if empty.nbytes < HUGE_PAGE else _aligned_mapping(empty.nbytes)
    except OSError:
        return empty
    return torch.frombuffer(memory, dtype=empty.dtype, count=empty.numel(), offset=start).view(empty.shape)


def _whole_huge_pages(tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
    """The runs of them that the tensors fill. Those of a mapped checkpoint lie end to end."""
    runs: list[list[int]] = []
    for start, size in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors):
        if runs and start < runs[-1][1] + mmap.PAGESIZE:
            runs[-1][1] = max(runs[-1][1], start + size)
        else:
            runs.append([start, start + size])
    trimmed = ((start + -start % HUGE_PAGE, end - end % HUGE_PAGE) for start, end in runs)
    return [(start, end) for start, end in trimmed if start < end]


def place_weights(weights: Iterable[torch.Tensor]) -> None:
    """Asks for huge pages under the weights, and spreads them over NUMA nodes. No address or value changes.

    Linux reads a mapped file into huge pages if it is asked before the first read. A copy would always get them, but
    could not be shared between processes or dropped when memory is short.
    """
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    madvise, nodes = ctypes.CDLL(None).madvise, numa.usable_nodes()
    for start, end in _whole_huge_pages(weight for weight in weights if weight.is_cpu and weight.is_contiguous()):
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
        if len(nodes) > 1:
            numa.interleave(start, end, nodes, HUGE_PAGE)


def read_into_huge_pages(files: Sequence[str], room: int) -> None:
    """Brings the files into the page cache, as the first token would, unless they take more than `room` bytes.

    safetensors reads a byte of each tensor before `place_weights` can ask, and Linux would fill the cache around
    those bytes with small pages, which then stay.
    """
    if not hasattr(mmap, "MADV_HUGEPAGE") or sum(map(os.path.getsize, files)) > room:
        return
    for path in files:
        with (
            contextlib.suppress(OSError, ValueError),  # the loader says what is wrong with a file
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory,
        ):
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory.madvise(mmap.MADV_RANDOM)  # reading ahead falls back to small pages
            memory[::HUGE_PAGE]
