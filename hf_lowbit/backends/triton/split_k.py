"""The counters through which the splits of a split-K matmul learn which of them ends last.

A kernel finds them zero and leaves them zero, so nothing has to be launched to clear them. Launches that could overlap
never share any: each stream has its own, and so has each launch in a CUDA graph, which may be replayed on any stream.
"""

import functools
import threading

import torch
from torch import Tensor

RESERVED = 1 << 20
PER_STREAM = 1024
"""The most that one launch may need."""


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class SplitKCounters:
    """One device's. They are allocated together and early, since `torch.compile` lets nothing that is allocated while
    it warms up a graph outlive the call.
    """

    def __init__(self, device: torch.device) -> None:
        self.free = torch.zeros(RESERVED, dtype=torch.int32, device=device)
        self.by_stream: dict[int, Tensor] = {}
        self.lock = threading.Lock()
        if self.free.is_cuda:
            torch.cuda.current_stream(device).synchronize()  # other streams must see the zeros

    def _reserve(self, count: int) -> Tensor | None:
        with self.lock:
            if count > len(self.free):
                return None
            taken, self.free = self.free[:count], self.free[count:]
            return taken

    def take(self, count: int, stream: int) -> Tensor:
        if is_capturing(self.free):
            found = self._reserve(count)
        elif (found := self.by_stream.get(stream)) is None and (found := self._reserve(PER_STREAM)) is not None:
            self.by_stream[stream] = found
        # Once all are given out, a launch pays for clearing its own.
        return self.free.new_zeros(count) if found is None else found


counters_on = functools.cache(SplitKCounters)
