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

from hf_lowbit.backends.base import BackendFailure, Obstacle
from hf_lowbit.backends.bitblas import cache
from hf_lowbit.backends.bitblas.layout import LAYOUT, Shape, operands, padded_shape
from hf_lowbit.backends.layouts import stored
from hf_lowbit.backends.triton import checks
from hf_lowbit.backends.triton.backend import TritonBackend, kernels, triton_routes
from hf_lowbit.backends.triton.dispatch import BATCH, DECODE, MOST_ROWS, Dispatch, Routes
from hf_lowbit.formats import PackedWeight, Scheme
from hf_lowbit.machine import gpus
from hf_lowbit.machine.gpus import Gpu

BITBLAS = "bitblas"
"""The back end, and the route through its operator."""
CAPABILITIES = (7.0, 8.9)
"""On anything newer its build fails without an error."""
WIDE_LAYER = 8192
"""Outputs from which its tiles of 128 by 128 are enough to occupy a GPU."""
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
        self.one_row, self.rows = (load_library(folder / name) for name in cache.LIBRARIES)

    def __call__(self, inputs: Tensor, data: Tensor, products: Tensor) -> None:
        codes, rows = data.data_ptr(), inputs.shape[0]
        scales = codes + self.shape.code_bytes
        addresses = inputs.data_ptr(), codes, scales, scales + self.shape.scale_bytes, products.data_ptr()
        stream = ctypes.c_void_p(torch.cuda.current_stream(inputs.device).cuda_stream)
        if rows == 1:
            self.one_row.call(*map(ctypes.c_void_p, addresses), stream)
        else:
            self.rows.call(*map(ctypes.c_void_p, addresses), ctypes.c_int(rows), stream)


def is_repacked(weight: PackedWeight) -> bool:
    return weight.layout == LAYOUT.name


@functools.cache
def _routes(gpu: Gpu, dtype: torch.dtype, is_wide: bool) -> Routes:
    """BitBLAS's published figures are good at one row and poor at four, so Triton takes the small batches."""
    possible = triton_routes(gpu, dtype).possible
    more_rows = (
        [(64, BATCH), (128, BITBLAS if is_wide else BATCH)] if BATCH in possible else [(8, DECODE), (128, BITBLAS)]
    )
    return Routes(BITBLAS, (BITBLAS, *possible), Dispatch.of([(1, BITBLAS), *more_rows]))


class BitblasBackend(TritonBackend):
    name, title = BITBLAS, "BitBLAS"
    widths = (2, 4)
    """It has no 3-bit type, and its 8-bit kernel crashes the process."""
    only_dtype = torch.float16
    layout = LAYOUT
    stand_in = TritonBackend.name

    def __init__(self) -> None:
        super().__init__()
        self.operators: dict[tuple[Shape, torch.device], Operator] = {}

    def forget(self) -> None:
        super().forget()
        self.operators.clear()

    def obstacle(self, gpu: Gpu | None) -> Obstacle | None:
        oldest, newest = CAPABILITIES
        if gpu is None or gpu.is_amd:
            return Obstacle("it needs an NVIDIA GPU")
        if not oldest <= gpu.compute_capability <= newest:
            return Obstacle(f"it builds for sm_70 to sm_89, not {gpu.architecture}")
        if not gpus.is_installed("bitblas"):
            return Obstacle("BitBLAS is not installed", 'install the "bitblas" extra of hf_lowbit')
        if gpus.find_nvcc() is None:
            return Obstacle("nvcc was not found", "install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME")
        # The input transform on either side of its product is a Triton kernel.
        return super().obstacle(gpu)

    def refusal(self, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str | None:
        if (gpu := gpus.describe(device)) is None:
            return f"it needs a CUDA GPU, and the layer is on {device.type}"
        if (obstacle := self.obstacle(gpu)) is not None:
            return obstacle.problem
        if scheme.bits not in self.widths:
            return f"it takes 2 and 4 bits, not {scheme.bits}"
        if dtype != torch.float16:
            return f"it takes float16, not {str(dtype).removeprefix('torch.')}"
        shape = padded_shape(scheme)
        if max(shape.out_features, MOST_ROWS) * max(shape.in_features, MOST_ROWS) >= 2**31:
            return "the layer is too large for its 32-bit offsets"
        return None

    def repacking_refusal(self, weight: PackedWeight) -> str | None:
        scheme, data = weight.scheme, weight.data
        if is_repacked(weight):
            scales = operands(data, padded_shape(scheme)).scales
        else:
            scales = data.reshape(-1, scheme.group_bytes)[:, : scheme.head_bytes].contiguous().view(torch.float16)
        fits = float(scales.abs().max()) * 2**scheme.bits <= LARGEST_WEIGHT
        return None if fits else "its weights are too large for float16 products"

    def added_bytes(self, scheme: Scheme) -> int:
        """A float16 zero point for each group."""
        return 2 * scheme.out_features * scheme.groups if scheme.bits in self.widths and not scheme.experts else 0

    def routes(self, weight: PackedWeight, gpu: Gpu, dtype: torch.dtype) -> Routes:
        if not is_repacked(weight):
            return super().routes(weight, gpu, dtype)
        return _routes(gpu, dtype, weight.scheme.out_features >= WIDE_LAYER)

    def build(self, layers: Iterable[tuple[Scheme, torch.device]], *, retry: bool) -> None:
        """Builds several layers' operators side by side. What fails here fails again in `prepare`, with its reason."""
        with suppress(OSError, ImportError, subprocess.SubprocessError):
            wanted = {(padded_shape(scheme), device) for scheme, device in layers}
            untuned = [job for job in wanted if not cache.is_built(cache.folder_of(*job, tuned=True))]
            cache.build(untuned, retry=retry)

    def prepare(self, weight: PackedWeight, dtype: torch.dtype, may_repack: bool) -> PackedWeight:
        if not may_repack or weight.scheme.experts or self.repacking_refusal(weight):
            return super().prepare(weight, dtype, False)
        weight = weight if is_repacked(weight) else LAYOUT.repack(weight)
        with torch.cuda.device(weight.data.get_device()):
            self._check_operator(weight)
        return weight

    def tune(self, weight: PackedWeight) -> None:
        """Has BitBLAS search for this repacked layer's kernels. They are kept only if they pass the check."""
        if not is_repacked(weight):
            return
        job = padded_shape(weight.scheme), weight.data.device
        cache.build([job], tuned=True, retry=True)
        folder = cache.require(cache.folder_of(*job, tuned=True))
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
                self.operators[shape, device] = Operator(shape, cache.libraries_of(shape, device))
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
