"""Memory for packed weights. Streaming them through 4 KiB pages costs about a tenth of the bandwidth."""

import mmap

import torch

HUGE_PAGE = 2 << 20


def on_huge_pages(empty: torch.Tensor) -> torch.Tensor:
    """An uninitialised CPU tensor like the given one, on huge pages where the system offers them."""
    if empty.nbytes < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return empty
    try:
        memory = mmap.mmap(-1, empty.nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % HUGE_PAGE
        # The tail stays on small pages, so no memory is wasted.
        memory.madvise(mmap.MADV_HUGEPAGE, start, empty.nbytes // HUGE_PAGE * HUGE_PAGE)
    except OSError:
        return empty
    return torch.frombuffer(memory, dtype=empty.dtype, count=empty.numel(), offset=start).view(empty.shape)
