"""Which back end runs a layer, and why."""

import functools
import warnings
from typing import NamedTuple

import torch

from hf_lowbit.backends.base import Backend, BackendFailure
from hf_lowbit.backends.cpu import CpuBackend
from hf_lowbit.backends.gpu import system
from hf_lowbit.backends.gpu.bitblas_backend import BitblasBackend
from hf_lowbit.backends.gpu.triton_backend import TritonBackend
from hf_lowbit.backends.reference import ReferenceBackend
from hf_lowbit.scheme import Scheme

BITBLAS, TRITON, CPU, REFERENCE = BitblasBackend(), TritonBackend(), CpuBackend(), ReferenceBackend()
BACKENDS: list[Backend] = [BITBLAS, TRITON, CPU, REFERENCE]
"""Fastest first."""
BACKEND_NAMES = tuple(backend.name for backend in BACKENDS)

_failures: dict[tuple[str, Scheme, torch.device], str] = {}
_warned: set[str] = set()


class RunOptions(NamedTuple):
    """How packed weights are run. A checkpoint stores none of it."""

    backend: str = "auto"
    int8_activations: bool = True


class Choice(NamedTuple):
    backend: Backend
    reason: str


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, stacklevel=1)


@functools.lru_cache(maxsize=4096)
def choose(scheme: Scheme, device: torch.device, dtype: torch.dtype, requested: str) -> Choice:
    """The first back end that can run the layer. One requested by name that cannot is a `ValueError`."""
    if requested != "auto":
        for backend in BACKENDS:
            if backend.name == requested:
                if (refusal := backend.refusal(scheme, device, dtype)) is None:
                    return Choice(backend, "requested")
                raise ValueError(f"backend={requested!r} cannot run a {scheme.bits}-bit layer on {device}: {refusal}")
        raise ValueError(f"backend must be 'auto' or one of {BACKEND_NAMES}, not {requested!r}")
    gpu = system.describe(device)
    refusals: list[str] = []
    for backend in (BITBLAS, TRITON) if gpu else (CPU,):
        refusal = _failures.get((backend.name, scheme._replace(experts=0), device))
        if (refusal := refusal or backend.refusal(scheme, device, dtype)) is None:
            return Choice(backend, "; ".join(refusals) or "fastest")
        refusals.append(f"not {backend.name}: {refusal}")
    if gpu and (obstacle := system.triton_obstacle(gpu)) is not None:
        advice = f" To mend that: {obstacle.remedy}" if obstacle.remedy else ""
        _warn_once("slow", f"hf_lowbit runs its slow reference back end on {gpu.name}: {obstacle.problem}.{advice}")
    return Choice(REFERENCE, "; ".join(refusals))


def give_up(backend: Backend, scheme: Scheme, device: torch.device, requested: str, failure: BackendFailure) -> None:
    """Has `choose` pass over a back end that failed on such layers. If it was requested by name, raises instead."""
    layer = f"a {scheme.bits}-bit layer of {scheme.out_features} x {scheme.in_features} on {device}"
    if requested != "auto":
        raise BackendFailure(f"backend={requested!r} failed on {layer}: {failure}") from failure
    _failures[backend.name, scheme._replace(experts=0), device] = str(failure)
    choose.cache_clear()
    _warn_once(
        backend.name,
        f"hf_lowbit's {backend.name} back end failed on {layer}: {failure}. The next back end takes every layer "
        "that it fails on; `hf_lowbit.summary(model)` lists them.",
    )


def forget() -> None:
    """Drops what this process has learnt about its back ends, so that they are chosen and checked anew."""
    choose.cache_clear()
    for memory in (_failures, _warned, BITBLAS.operators, BITBLAS.checked, TRITON.checked):
        memory.clear()
