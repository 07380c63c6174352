"""Forward passes that can stop at any layer and go on later.

Calibration needs every batch's input to a layer before any batch goes through it. Pausing the model's own
`forward` gives that for any architecture, in one pass. A thread is Python's way to keep a paused call stack;
only one of them runs at a time, so results do not depend on scheduling.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

_current = threading.local()


class _Abandoned(BaseException):
    """Unwinds a pass whose result is not needed. Not an `Exception`, so that model code lets it through."""


def _side_streams() -> list[torch.cuda.Stream]:
    """Those that this thread has chosen. Nothing would order another thread's default stream with them."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return [stream for stream in map(torch.cuda.current_stream, devices) if stream.cuda_stream]


class Pass:
    """Calls `function` without gradients, a stretch at each `advance`."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.request: Any = None
        """What the pass gave to `pause`, or `None` if it is not paused."""
        self._error: BaseException | None = None
        self._abandoned = False
        self._turn, self._yielded = threading.Semaphore(0), threading.Semaphore(0)
        arguments = function, torch.get_num_threads(), _side_streams()
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)

    def _run(self, function: Callable[[], Any], threads: int, streams: list[torch.cuda.Stream]) -> None:
        _current.value = self
        try:
            torch.set_num_threads(threads)
            for stream in streams:
                torch.cuda.set_stream(stream)
            with torch.no_grad():
                function()
        except _Abandoned:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._yielded.release()

    def advance(self) -> None:
        """Runs to the next pause or the end, and raises what the pass raised."""
        self.request = None
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._turn.release()
        self._yielded.acquire()
        if self._error is not None:
            raise self._error

    def pause(self, request: Any) -> None:
        """Called from within the pass."""
        self.request = request
        self._yielded.release()
        self._turn.acquire()
        if self._abandoned:
            raise _Abandoned

    def close(self) -> None:
        self._abandoned, self.request = True, None
        self._turn.release()
        if self._thread.ident is not None:
            self._thread.join()


def current_pass() -> Pass | None:
    return getattr(_current, "value", None)
