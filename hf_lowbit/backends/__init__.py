"""Ways to multiply by a packed weight. Each back end says why it cannot take a layer."""

from hf_lowbit.backends.diagnosis import diagnose
from hf_lowbit.backends.gpu.bitblas_layout import is_repacked, stored
from hf_lowbit.backends.gpu.system import bitblas_could_serve
from hf_lowbit.backends.ops import adopt, dequantize, lookup, matmul, routed_matmul
from hf_lowbit.backends.selection import BACKEND_NAMES, RunOptions, choose

__all__ = [
    "BACKEND_NAMES",
    "RunOptions",
    "adopt",
    "bitblas_could_serve",
    "choose",
    "dequantize",
    "diagnose",
    "is_repacked",
    "lookup",
    "matmul",
    "routed_matmul",
    "stored",
]
