"""BitBLAS's operators: those that were built ahead, or else new ones where BitBLAS and nvcc are installed."""

import pytest
import torch
from conformance import AFFINE_CODES, Case, build, check
from gpu_conformance import run_case
from gpu_host import DEVICE, MARKS, OPERATOR_SCHEMES, require_operator

from hf_lowbit import backends
from hf_lowbit.backends import RunOptions
from hf_lowbit.backends.bitblas.backend import BITBLAS
from hf_lowbit.backends.dispatch import BATCH, DECODE, DENSE

pytestmark = MARKS


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("affine", [None, *AFFINE_CODES])
def test_conformance(bits, affine):
    for rows, extreme in ((1, False), (2, not affine), (7, False), (130, False)):
        case = Case(bits, 32, bool(affine), torch.float16, rows, 100, 576, extreme, affine)
        require_operator(case.scheme)
        run_case(case, (BITBLAS, DECODE, BATCH, DENSE) if rows == 7 else (BITBLAS,), DEVICE, repacked=True)


@pytest.mark.parametrize("scheme", OPERATOR_SCHEMES[2:], ids=lambda scheme: str(scheme.shape))
def test_a_real_layer_in_a_graph(scheme):
    require_operator(scheme)
    run, (inputs, weight, bias) = (
        RunOptions("bitblas"),
        build(Case(4, 32, False, torch.float16, 1, *scheme.shape), DEVICE),
    )
    held = backends.prepare(weight, inputs.dtype, run, may_repack=True)
    assert held.layout == "bitblas"
    backends.matmul(inputs, held, bias, run)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = backends.matmul(inputs, held, bias, run)
    inputs.normal_()
    graph.replay()
    check(outputs, inputs, weight, bias, operand_dtype=torch.float16)
