import pytest
from gpu_conformance import CASES, run_case
from gpu_host import CAN_RUN, DEVICE, MARKS, sized

from hf_lowbit.backends.gpus import gpu_of
from hf_lowbit.backends.triton.backend import triton_routes

pytestmark = MARKS

# Each case compiles kernels of its own, hence a sample. A prime stride meets every shape, dtype and form.
STRIDE = sized(43, 211)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=f"{case.bits}bit-{index}", marks=[pytest.mark.slow] * bool(index % STRIDE))
        for index, case in enumerate(CASES if CAN_RUN else CASES[:1])
    ],
)
def test_conformance(case):
    run_case(case, triton_routes(gpu_of(DEVICE), case.dtype).possible, DEVICE)
