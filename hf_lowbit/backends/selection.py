"""Which back end runs a layer, and why."""

import functools
from typing import NamedTuple

import torch

from hf_lowbit.backends.base import Backend
from hf_lowbit.backends.reference import ReferenceBackend
from hf_lowbit.scheme import Scheme

BACKEND_NAMES = ("bitblas", "triton", "cpu", "reference")

BACKENDS: list[Backend] = [ReferenceBackend()]
"""Fastest first."""


class RunOptions(NamedTuple):
    """How packed weights are run. A checkpoint stores none of it."""

    backend: str = "auto"
    int8_activations: bool = True


class Choice(NamedTuple):
    backend: Backend
    reason: str


@functools.lru_cache(maxsize=4096)
def choose(scheme: Scheme, device: torch.device, dtype: torch.dtype, requested: str) -> Choice:
    """The first back end that can run the layer. One requested by name that cannot is a `ValueError`."""
    refusals = []
    for backend in BACKENDS:
        if requested not in ("auto", backend.name):
            continue
        refusal = backend.refusal(scheme, device, dtype)
        if refusal is None:
            return Choice(backend, "requested" if requested != "auto" else "; ".join(refusals) or "fastest")
        refusals.append(f"not {backend.name}: {refusal}")
    raise ValueError(f"backend={requested!r} cannot run a {scheme.bits}-bit layer on {device} ({'; '.join(refusals)})")
