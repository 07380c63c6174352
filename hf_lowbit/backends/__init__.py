"""Ways to multiply by a packed weight. Each back end says why it cannot take a layer."""

from hf_lowbit.backends.diagnosis import diagnose
from hf_lowbit.backends.gpu.system import bitblas_could_serve
from hf_lowbit.backends.ops import dequantize, lookup, matmul
from hf_lowbit.backends.selection import BACKEND_NAMES, RunOptions, choose

__all__ = ["BACKEND_NAMES", "RunOptions", "bitblas_could_serve", "choose", "dequantize", "diagnose", "lookup", "matmul"]
