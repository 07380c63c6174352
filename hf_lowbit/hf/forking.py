"""Lets a process fork once it has loaded a model, as `gunicorn --preload` does.

Packing starts torch's OpenMP threads. With GNU's runtime, a forked child waits for ever for threads that it lacks.
"""

import ctypes
import functools
import os
import sys

from hf_lowbit import compat

OMP_PAUSE_SOFT = 1


@functools.cache
def stop_threads_before_forks() -> None:
    """Both processes start new ones when they next need them."""
    if sys.platform != "linux":
        return
    # Looked up through torch's own library, so that it is the runtime that torch uses.
    pause = getattr(ctypes.CDLL(compat.torch_extension_file()), "omp_pause_resource_all", None)
    if pause is not None:
        os.register_at_fork(before=functools.partial(pause, OMP_PAUSE_SOFT))
