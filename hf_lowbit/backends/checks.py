"""Compares a kernel with the reference, once, before it serves a kind of layer."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hf_lowbit.backends.base import BackendFailure
from hf_lowbit.backends.layouts import stored
from hf_lowbit.backends.reference import ReferenceBackend
from hf_lowbit.formats.weight import PackedWeight, dequantize

TOLERANCE = 2.0**-8
"""Of the largest value: several times what float16 operands cost. bfloat16 results get twice their epsilon."""
SPARE_ROWS = 8
"""Only the reference multiplies these. They show how large results are, which a single output may not."""


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Whatever a compiler or a driver raises becomes a `BackendFailure`."""
    try:
        with torch.no_grad():
            yield
    except (BackendFailure, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # Triton wraps an error once for each function that it passes through.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        last_line = (str(cause).strip().splitlines() or [""])[-1]
        raise BackendFailure(f"{what} did not run ({type(cause).__name__}: {last_line})") from error


def compare(actual: Tensor, expected: Tensor, what: str) -> bool:
    """Raises `BackendFailure` unless `expected` starts with `actual`. Returns `False` if it is no test of anything."""
    rounded = expected.to(actual.dtype)
    if not (rounded.isfinite().all() and rounded.any()):
        return False
    limits = torch.finfo(actual.dtype)
    allowed = expected.abs().max() * max(TOLERANCE, 2 * limits.eps) + limits.smallest_normal * limits.eps
    # Written so that NaN fails.
    if not ((actual.float() - expected[: len(actual)]).abs() <= allowed).all():
        raise BackendFailure(f"{what} disagrees with the reference")
    return True


def probe_inputs(rows: int, weight: PackedWeight, dtype: torch.dtype, width: int | None = None) -> Tensor:
    """From a generator of their own, so that a seeded generation does not depend on whether a check ran."""
    generator = torch.Generator().manual_seed(rows)
    values = torch.randn(
        rows, width or weight.scheme.in_features, generator=generator, device="cpu", dtype=torch.float32
    )
    return values.to(weight.data.device, dtype)


def reference_matmul(inputs: Tensor, weight: PackedWeight) -> Tensor:
    return ReferenceBackend().matmul(inputs.float(), stored(weight), None, False)


def check_matmul(
    multiply: Callable[[Tensor], Tensor], rows: int, weight: PackedWeight, dtype: torch.dtype, what: str
) -> bool:
    with failing_as(what):
        inputs = probe_inputs(rows + SPARE_ROWS, weight, dtype)
        # The kernel goes first, or its empty output could be memory in which the reference left the right answer.
        actual = multiply(inputs[:rows])
        return compare(actual, reference_matmul(inputs, weight), what)


def check_gradient(multiply: Callable[[Tensor], Tensor], weight: PackedWeight, dtype: torch.dtype) -> bool:
    with failing_as("its backward pass"):
        gradient = probe_inputs(1, weight, dtype, weight.scheme.out_features)
        actual = multiply(gradient)
        parts = (gradient[:, rows].float() @ dequantize(strip) for rows, strip in stored(weight).strips())
        return compare(actual, functools.reduce(torch.add, parts), "its backward pass")
