"""Which back end runs a layer, and why."""

import functools
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from hf_lowbit.backends import dispatch, gpus
from hf_lowbit.backends.base import Backend, BackendFailure, GpuBackend, Obstacle
from hf_lowbit.backends.bitblas.backend import BitblasBackend
from hf_lowbit.backends.cpu import CpuBackend
from hf_lowbit.backends.gpus import Gpu
from hf_lowbit.backends.reference import ReferenceBackend
from hf_lowbit.backends.triton.backend import TritonBackend
from hf_lowbit.formats.scheme import Scheme

BACKENDS: list[Backend] = [BitblasBackend(), TritonBackend(), CpuBackend(), ReferenceBackend()]
"""Fastest first. The last takes any layer."""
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


def named(name: str) -> Backend:
    if name not in BACKEND_NAMES:
        raise ValueError(f"backend must be 'auto' or one of {BACKEND_NAMES}, not {name!r}")
    return BACKENDS[BACKEND_NAMES.index(name)]


def _candidates(on_gpu: bool) -> list[Backend]:
    return [backend for backend in BACKENDS if backend.runs_on_gpu in (None, on_gpu)]


def _awaits_autotuning(backend: Backend, scheme: Scheme, gpu: Gpu | None, dtype: torch.dtype) -> str | None:
    if gpu and backend.needs_autotuning(gpu) and dispatch.preferred_backend(scheme, gpu, dtype) != backend.name:
        return f"on {gpu.architecture} it serves only where `hf-lowbit bench --tune` has found it faster"
    return None


def contenders(scheme: Scheme, device: torch.device, dtype: torch.dtype, requested: str) -> list[GpuBackend]:
    """The back ends that autotuning must compare for a layer on a GPU."""
    gpu, chosen = gpus.describe(device), choose(scheme, device, dtype, requested).backend
    able = [b for b in BACKENDS if isinstance(b, GpuBackend) and b.refusal(scheme, device, dtype) is None]
    is_open = requested == "auto" and gpu is not None and any(backend.needs_autotuning(gpu) for backend in able)
    return [backend for backend in able if is_open or backend is chosen]


def build_ahead(schemes: Collection[Scheme], dtype: torch.dtype, machine: Collection[Gpu]) -> list[Path]:
    """Puts into the cache what these linear layers would have to build on such GPUs, and returns its folders."""
    return [folder for backend in BACKENDS for folder in backend.build_ahead(schemes, dtype, machine)]


def first_for(devices: Sequence[Gpu], bits: int) -> Backend:
    """The back end that linear layers of this width would get on all of these GPUs, in a dtype that it takes."""
    able = (backend for backend in _candidates(True) if bits in backend.widths)
    return next(b for b in able if not any(b.needs_autotuning(gpu) or b.obstacle(gpu) for gpu in devices))


@functools.lru_cache(maxsize=4096)
def choose(scheme: Scheme, device: torch.device, dtype: torch.dtype, requested: str) -> Choice:
    """The first back end that can run the layer. One requested by name that cannot is a `ValueError`."""
    if requested != "auto":
        if (refusal := named(requested).refusal(scheme, device, dtype)) is None:
            return Choice(named(requested), "requested")
        raise ValueError(f"backend={requested!r} cannot run a {scheme.bits}-bit layer on {device}: {refusal}")
    gpu = gpus.describe(device)
    candidates = _candidates(gpu is not None)
    refusals: list[str] = []
    for backend in candidates:
        refusal = _failures.get((backend.name, scheme._replace(experts=0), device))
        refusal = refusal or backend.refusal(scheme, device, dtype) or _awaits_autotuning(backend, scheme, gpu, dtype)
        if refusal is None:
            break
        refusals.append(f"not {backend.name}: {refusal}")
    if gpu is None and device.type not in ("cpu", "meta"):
        _warn_once(
            device.type,
            f"hf_lowbit has no kernels for {device.type}, so its slow reference back end runs there. "
            'The CPU has them: use `model.cpu()`, or `device="cpu"` wherever the model was moved.',
        )
    elif device.type != "meta" and backend is candidates[-1] and (obstacle := candidates[-2].obstacle(gpu)):
        place = gpu.name if gpu else "the CPU"
        advice = f" To mend that: {obstacle.remedy}" if obstacle.remedy else ""
        _warn_once(place, f"hf_lowbit runs its slow reference back end on {place}: {obstacle.problem}.{advice}")
    return Choice(backend, "; ".join(refusals) or "fastest")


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


def _without_gpu() -> Obstacle:
    if torch.version.cuda is None and torch.version.hip is None:
        return Obstacle("no GPU: this torch is a CPU build", "if the machine has a GPU, install a CUDA or ROCm torch")
    return Obstacle("no GPU is visible", "if the machine has one, check its driver and CUDA_VISIBLE_DEVICES")


def diagnose() -> list[tuple[str, str | None, str | None]]:
    """`(name, problem, remedy)` for each back end, for `hf-lowbit doctor`. One that can run has neither."""
    gpu = gpus.describe(torch.device("cuda"))
    obstacles = {b.name: _without_gpu() if b.runs_on_gpu and gpu is None else b.obstacle(gpu) for b in BACKENDS}
    return [(name, None, None) if found is None else (name, *found) for name, found in obstacles.items()]


def forget() -> None:
    """Drops what this process has learnt about its back ends, so that they are chosen and checked anew."""
    choose.cache_clear()
    _failures.clear()
    _warned.clear()
    for backend in BACKENDS:
        backend.forget()
