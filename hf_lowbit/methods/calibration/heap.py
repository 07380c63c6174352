"""Gives freed memory back to the system."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MiB, in a heap for each thread: several packed models' worth in all."""
    if _trim is not None:
        _trim(0)
