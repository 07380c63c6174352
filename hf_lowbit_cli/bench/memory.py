"""The peak of a process's own memory, leaving out mapped files, which the system can drop at will."""

import threading
from typing import Self

import psutil

SAMPLE_SECONDS = 0.005


def anonymous_bytes() -> int:
    """Where the system does not tell mapped files apart, this is all resident memory."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


class PeakMemory:
    """`with PeakMemory() as memory:` leaves the most that the block added in `memory.bytes`."""

    def __enter__(self) -> Self:
        self.bytes, self._start, self._done = 0, anonymous_bytes(), threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_done, daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._sampler.join()

    def _sample_until_done(self) -> None:
        done = False
        while not done:
            done = self._done.wait(SAMPLE_SECONDS)
            self.bytes = max(self.bytes, anonymous_bytes() - self._start)
