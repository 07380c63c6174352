"""The kernel benchmark, which fails on a wrong product. A speed is a figure in the report, and never a failure."""

import pytest
import torch
from gpu_host import DEVICE, MARKS, OPERATOR_SCHEMES, RUN, require_operator, sized

from hf_lowbit.backends import RunOptions
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit_cli.bench import kernel_timing, kernels

pytestmark = MARKS

SAMPLE = sized([(4096, 4096), (8192, 8192), (14336, 4096), (4096, 14336), (28672, 11008)], [(16, 64)])
REST = sized([shape for shape in kernels.default_shapes(DEVICE) if shape not in SAMPLE], [])


@pytest.fixture
def measure(record_property, monkeypatch):
    monkeypatch.setattr(kernel_timing, "CPU_CACHE_BYTES", 1 << 12)
    monkeypatch.setattr(kernel_timing, "MOST_COPIES", sized(kernel_timing.MOST_COPIES, 1))

    def measure(schemes, rows, run):
        cells = kernels.measure_kernels(schemes, rows, DEVICE, torch.float16, run, sized(5, 1)).cells
        for cell in cells:
            goal = 3 if cell.rows == 1 and min(cell.out_features, cell.in_features) >= 8192 else 0.9
            record_property(
                f"{cell.out_features} x {cell.in_features}, {cell.bits} bits, {cell.rows} rows, {cell.route}",
                f"{cell.seconds * 1e6:.1f} us, {cell.float_seconds / cell.seconds:.2f}x float16 (goal {goal}); "
                f"eager {cell.eager_float_seconds / cell.eager_seconds:.2f}x",
            )
        return cells

    return measure


@pytest.mark.parametrize("shape", [*SAMPLE, *(pytest.param(shape, marks=pytest.mark.slow) for shape in REST)], ids=str)
def test_triton(shape, measure):
    schemes = [Scheme.for_shape(shape, bits, kernels.GROUP_SIZE) for bits in kernels.WIDTHS]
    assert {cell.backend for cell in measure(schemes, sized(kernels.ROWS, (1, 2)), RUN)} == {"triton"}


@pytest.mark.parametrize("scheme", OPERATOR_SCHEMES[2:], ids=lambda scheme: str(scheme.shape))
def test_bitblas_beside_triton(scheme, measure):
    require_operator(scheme)
    cells = [cell for run in (RunOptions("bitblas"), RUN) for cell in measure([scheme], [1], run)]
    assert [cell.backend for cell in cells] == ["bitblas", "triton"]
