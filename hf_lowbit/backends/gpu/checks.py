"""Compares a kernel with the reference, once, before it serves a kind of layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hf_lowbit.backends.base import BackendFailure
from hf_lowbit.backends.gpu.bitblas_layout import stored
from hf_lowbit.backends.reference import ReferenceBackend
from hf_lowbit.packing import PackedWeight

TOLERANCE = 2.0**-6
"""Of a row's largest value: four times the rounding of bfloat16, and far below what one misread group causes."""


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Whatever a compiler or a driver raises becomes a `BackendFailure`."""
    try:
        with torch.no_grad():
            yield
    except (BackendFailure, torch.OutOfMemoryError):
        raise
    except Exception as error:
        last_line = (str(error).strip().splitlines() or [""])[-1]
        raise BackendFailure(f"{what} did not run ({type(error).__name__}: {last_line})") from error


def compare(actual: Tensor, expected: Tensor, what: str) -> bool:
    """Raises `BackendFailure` if they differ. Returns `False` if the expected values are no test of anything."""
    rounded = expected.to(actual.dtype)
    if not (rounded.isfinite().all() and rounded.any()):
        return False
    limits = torch.finfo(actual.dtype)
    allowed = expected.abs().amax(-1, keepdim=True) * TOLERANCE + limits.smallest_normal * limits.eps
    # Written so that NaN fails.
    if not ((actual.float() - expected).abs() <= allowed).all():
        raise BackendFailure(f"{what} disagrees with the reference")
    return True


def probe_inputs(rows: int, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """From a generator of their own, so that a seeded generation does not depend on whether a check ran."""
    generator = torch.Generator().manual_seed(rows)
    values = torch.randn(rows, weight.scheme.in_features, generator=generator, device="cpu", dtype=torch.float32)
    return values.to(weight.data.device, dtype)


def reference_product(inputs: Tensor, weight: PackedWeight) -> Tensor:
    return ReferenceBackend().matmul(inputs.float(), stored(weight), None, False)


def check_product(
    multiply: Callable[[Tensor], Tensor], rows: int, weight: PackedWeight, dtype: torch.dtype, what: str
) -> bool:
    with failing_as(what):
        inputs = probe_inputs(rows, weight, dtype)
        # The kernel goes first, or its empty output could be memory in which the reference left the right answer.
        actual = multiply(inputs)
        return compare(actual, reference_product(inputs, weight), what)
