"""BitBLAS's operators, for float16 layers of 2 and 4 bits. Triton's kernels take the row counts that it is slow at."""

import ctypes
import functools
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from hf_lowbit.backends.base import BackendFailure
from hf_lowbit.backends.gpu import bitblas_cache, checks, system
from hf_lowbit.backends.gpu.bitblas_layout import Shape, is_repacked, operands, padded_shape, repack, stored
from hf_lowbit.backends.gpu.dispatch import BITBLAS, MOST_ROWS, Dispatch, dispatch_for
from hf_lowbit.backends.gpu.triton_backend import TritonBackend, gpu_of, kernels
from hf_lowbit.packing import SCALE_BYTES, PackedWeight
from hf_lowbit.scheme import Scheme

# BitBLAS multiplies in float16 before it adds in float32. Inputs below 2**4 keep small products above the subnormal
# numbers, and weights below 2**12 keep large ones finite.
PEAK_EXPONENT = 4
LARGEST_WEIGHT = 65504 / 2**PEAK_EXPONENT
CHECKED_ROWS = (1, 3, 17, 65)
"""A row count for each kernel that an operator can hold."""


def load_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    library.call.restype = None
    library.init()
    return library


class Operator:
    """The libraries that `bitblas.Matmul` built, called as its `forward` calls them. They need no BitBLAS to run."""

    def __init__(self, shape: Shape, folder: Path) -> None:
        self.shape = shape
        self.one_row, self.rows = (load_library(folder / name) for name in bitblas_cache.LIBRARIES)

    def __call__(self, inputs: Tensor, data: Tensor, products: Tensor) -> None:
        codes, rows = data.data_ptr(), inputs.shape[0]
        scales = codes + self.shape.code_bytes
        addresses = inputs.data_ptr(), codes, scales, scales + self.shape.scale_bytes, products.data_ptr()
        stream = ctypes.c_void_p(torch.cuda.current_stream(inputs.device).cuda_stream)
        if rows == 1:
            self.one_row.call(*map(ctypes.c_void_p, addresses), stream)
        else:
            self.rows.call(*map(ctypes.c_void_p, addresses), ctypes.c_int(rows), stream)


def _fits_float16(weight: PackedWeight) -> bool:
    scheme, data, _ = weight
    if is_repacked(weight):
        scales = operands(data, padded_shape(scheme)).scales
    else:
        scales = data.reshape(-1, scheme.group_bytes)[:, :SCALE_BYTES].contiguous().view(torch.float16)
    return float(scales.abs().max()) * 2**scheme.bits <= LARGEST_WEIGHT


class BitblasBackend(TritonBackend):
    name = "bitblas"

    def __init__(self) -> None:
        super().__init__()
        self.operators: dict[tuple[Shape, torch.device], Operator] = {}

    def refusal(self, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str | None:
        if (gpu := system.describe(device)) is None:
            return f"it needs a CUDA GPU, and the layer is on {device.type}"
        if (obstacle := system.bitblas_obstacle(gpu)) is not None:
            return obstacle.problem
        if scheme.bits not in system.BITBLAS_BITS:
            return f"it takes 2 and 4 bits, not {scheme.bits}"
        if dtype != torch.float16:
            return f"it takes float16, not {str(dtype).removeprefix('torch.')}"
        shape = padded_shape(scheme)
        if max(shape.out_features, MOST_ROWS) * max(shape.in_features, MOST_ROWS) >= 2**31:
            return "the layer is too large for its 32-bit offsets"
        return None

    def dispatch(self, weight: PackedWeight, device: torch.device, dtype: torch.dtype) -> Dispatch:
        return dispatch_for(weight.scheme, gpu_of(device), dtype, is_repacked(weight))

    def build(self, layers: Iterable[tuple[Scheme, torch.device]], *, retry: bool) -> None:
        """Builds several layers' operators side by side. What fails here fails again in `adopt`, with its reason."""
        with suppress(OSError, ImportError, subprocess.SubprocessError):
            wanted = {(padded_shape(scheme), device) for scheme, device in layers}
            untuned = [job for job in wanted if not bitblas_cache.is_built(bitblas_cache.folder_of(*job, tuned=True))]
            bitblas_cache.build(untuned, retry=retry)

    def adopt(self, weight: PackedWeight, dtype: torch.dtype, may_repack: bool) -> PackedWeight:
        if not (may_repack and not weight.scheme.experts and _fits_float16(weight)):
            return super().adopt(weight, dtype, False)
        weight = weight if is_repacked(weight) else repack(weight)
        with torch.cuda.device(weight.data.get_device()):
            self._check_operator(weight)
        return weight

    def tune(self, weight: PackedWeight) -> None:
        """Has BitBLAS search for this repacked layer's kernels. They are kept only if they pass the check."""
        job = padded_shape(weight.scheme), weight.data.device
        bitblas_cache.build([job], tuned=True, retry=True)
        folder = bitblas_cache.require(bitblas_cache.folder_of(*job, tuned=True))
        try:
            self.operators.pop(job, None)
            self.checked.clear()
            self._check_operator(weight)
        except BackendFailure:
            self.operators.pop(job, None)
            shutil.rmtree(folder)
            raise

    def _operator(self, shape: Shape, device: torch.device) -> Operator:
        if (shape, device) not in self.operators:
            with checks.failing_as("its operator"):
                self.operators[shape, device] = Operator(shape, bitblas_cache.libraries_of(shape, device))
        return self.operators[shape, device]

    def _check_operator(self, weight: PackedWeight) -> None:
        def check() -> bool:
            original, multiply = stored(weight), functools.partial(self._multiply, weight=weight, guarded=True)
            # A list, so that every kernel runs.
            return all(
                [checks.check_product(multiply, n, original, torch.float16, "its operator") for n in CHECKED_ROWS]
            )

        self._check_once(weight, BITBLAS, check)

    def check_route(self, route: str, inputs: Tensor, weight: PackedWeight, bias: Tensor | None) -> None:
        return self._check_operator(weight) if route == BITBLAS else super().check_route(route, inputs, weight, bias)

    def run(self, route: str, inputs: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        return self._multiply(inputs, weight, bias) if route == BITBLAS else super().run(route, inputs, weight, bias)

    def _multiply(
        self, inputs: Tensor, weight: PackedWeight, bias: Tensor | None = None, guarded: bool = False
    ) -> Tensor:
        rows, shape = inputs.shape[0], padded_shape(weight.scheme)
        operator = self._operator(shape, inputs.device)
        transformed, units = kernels().transform(inputs, weight, shape.in_features, PEAK_EXPONENT)
        products = inputs.new_empty(rows + guarded, shape.out_features, dtype=torch.float32)
        if guarded:
            # Its launches report no error, so NaN shows a kernel that never ran, or that reads or writes too far.
            products.fill_(torch.nan)
            transformed = torch.cat([transformed, torch.full_like(transformed[:1], torch.nan)])[:rows]
        operator(transformed, weight.data, products)
        if guarded and not products[rows].isnan().all():
            raise BackendFailure("its operator writes past its output")
        return kernels().restore(products, units, weight, bias, inputs)
