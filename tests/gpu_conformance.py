"""The conformance cases on each route of the GPU back ends, for the interpreter and for real GPUs alike."""

import torch
from conformance import build, check

from hf_lowbit import formats
from hf_lowbit.backends.bitblas.layout import LAYOUT
from hf_lowbit.backends.selection import BITBLAS
from hf_lowbit.backends.triton.dispatch import DECODE, DENSE


def check_route(route, actual, inputs, weight, bias):
    """`conformance.check`, with the rounding that this route is entitled to."""
    if route != DENSE:
        return check(actual, inputs, weight, bias, operand_dtype=torch.float32 if route == DECODE else torch.float16)
    # It rounds the weight after the rotation is undone, as a float model holds it.
    inputs, matrix, bias = (
        inputs.cpu(),
        formats.dequantize(weight, torch.float64).cpu(),
        0 if bias is None else bias.cpu(),
    )
    expected, eps = inputs.double() @ matrix.T + bias, torch.finfo(inputs.dtype).eps
    magnitudes = inputs.double().abs() @ matrix.abs().T
    spread = inputs.double().abs().sum(1, keepdim=True) * matrix.abs().amax(1)
    assert (actual.shape, actual.dtype) == (expected.shape, inputs.dtype)
    assert ((actual.cpu() - expected).abs() <= (magnitudes + expected.abs()) * eps + spread * 5e-7 + 1e-6).all()


def run_case(case, routes, device="cpu", repacked=False):
    inputs, weight, bias = build(case, device)
    held = LAYOUT.repack(weight) if repacked else weight
    for route in routes:
        check_route(route, BITBLAS.run(route, inputs, held, bias), inputs, weight, bias)
