"""The conformance cases on each route of the GPU back ends, for the interpreter and for real GPUs alike."""

import torch
from conformance import affine_cases, build, cases, check, trellis_cases

from hf_lowbit.backends.bitblas.layout import LAYOUT
from hf_lowbit.backends.selection import BITBLAS
from hf_lowbit.backends.triton.dispatch import DECODE, DENSE

CASES = [*cases(), *affine_cases(), *trellis_cases()]


def check_route(route, actual, inputs, weight, bias):
    """`conformance.check`, with the rounding that this route is entitled to."""
    operand_dtype = {DECODE: torch.float32, DENSE: inputs.dtype}.get(route, torch.float16)
    check(actual, inputs, weight, bias, operand_dtype=operand_dtype)


def run_case(case, routes, device="cpu", repacked=False):
    inputs, weight, bias = build(case, device)
    held = LAYOUT.repack(weight) if repacked else weight
    for route in routes:
        check_route(route, BITBLAS.run(route, inputs, held, bias), inputs, weight, bias)
