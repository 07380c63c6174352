"""Triton kernels for every width, on NVIDIA and AMD GPUs."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Hashable
from types import ModuleType

import torch
from torch import Tensor

from hf_lowbit.backends import gpus
from hf_lowbit.backends.base import Backend, Obstacle
from hf_lowbit.backends.gpus import Gpu
from hf_lowbit.backends.layouts import LAYOUTS, check_in_layout, stored
from hf_lowbit.backends.triton import checks
from hf_lowbit.backends.triton.arrivals import arrivals_on, is_capturing
from hf_lowbit.backends.triton.dispatch import (
    BATCH,
    DECODE,
    DENSE,
    MOST_ROWS,
    Dispatch,
    Routes,
    batch_tile,
    dispatch_for,
)
from hf_lowbit.backends.triton.row_major import RowMajor
from hf_lowbit.formats.rotation import rotate
from hf_lowbit.formats.scheme import TILE_ROWS, Scheme
from hf_lowbit.formats.weight import PackedWeight

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
CODES = ("grid", "symmetric", "affine", "ordered_affine", "trellis")
INTERPRETER = Gpu("Triton's interpreter", 0, 8.0, multiprocessors=1)
OLDEST_CAPABILITY = 7.0
ROUTED_ROWS = (16, 1024)
ROUTED_WEIGHTS_PER_EXPERT = 1 << 28
"""About what a GPU reads in the time that a loop on the host spends on one expert."""

Product = Callable[..., Tensor]
"""`[..., out]` from contiguous inputs, a weight and a bias, on the current device."""


@functools.cache
def kernels(module: str = "launch") -> ModuleType:
    """A module that imports Triton."""
    with checks.failing_as("importing Triton"):
        return importlib.import_module(f"{__package__}.{module}")


def gpu_of(device: torch.device) -> Gpu:
    return gpus.describe(device) or INTERPRETER


def is_interpreted(device: torch.device) -> bool:
    """Whether Triton's interpreter runs the kernels on this device, as it does in tests."""
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"


def has_tensor_cores(gpu: Gpu) -> bool:
    """Whether Triton uses them, which it does not on Volta and Turing."""
    return gpu.is_amd or gpu.compute_capability >= 8.0


@functools.cache
def triton_routes(gpu: Gpu, dtype: torch.dtype) -> Routes:
    # The batch kernel rounds to float16, which a float32 model has not agreed to.
    if dtype == torch.float32 or not has_tensor_cores(gpu):
        return Routes("triton", (DECODE, DENSE), Dispatch.of([(8, DECODE)]))
    return Routes("triton", (DECODE, BATCH, DENSE), Dispatch.of([(1, DECODE), (128, BATCH)]))


def _addressable(weight: PackedWeight, device: torch.device) -> PackedWeight:
    """A kernel trusts its pointers, so the tensors must be what the scheme says, and where the inputs are."""
    scheme, data, columns, layout = weight
    check_in_layout(weight)
    if data.device != device:
        raise RuntimeError(f"the inputs are on {device} and the packed weight is on {data.device}")
    if data.is_contiguous() and not data.data_ptr() % 16 and (columns is None or columns.is_contiguous()):
        return weight
    copy = data.clone(memory_format=torch.contiguous_format)
    return PackedWeight(scheme, copy, None if columns is None else columns.contiguous(), layout)


def _form(tensor: Tensor | None) -> Hashable:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.get_device(), tensor.is_contiguous())


class TritonBackend(Backend):
    name, title = "triton", "Triton"
    runs_on_gpu = True

    def __init__(self) -> None:
        self.checked: set[Hashable] = set()
        self.settled: dict[Hashable, Product] = {}
        """By all that a call's checks, route, grid and compiled kernels depend on."""

    def forget(self) -> None:
        self.checked.clear()
        self.settled.clear()

    def obstacle(self, gpu: Gpu | None) -> Obstacle | None:
        if gpu is not None and not gpu.is_amd and gpu.compute_capability < OLDEST_CAPABILITY:
            return Obstacle(f"it needs sm_70 or newer, not {gpu.architecture}")
        if not gpus.is_installed("triton"):
            package = "triton-windows" if sys.platform == "win32" else "triton"
            return Obstacle("Triton is not installed", f"pip install {package}")
        return None

    def reads(self, layout: str) -> bool:
        return super().reads(layout) or isinstance(LAYOUTS[layout], RowMajor)

    def refusal(self, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str | None:
        gpu = gpus.describe(device)
        if gpu is None and not is_interpreted(device):
            return f"it needs a CUDA or ROCm GPU, and the layer is on {device.type}"
        if (obstacle := self.obstacle(gpu)) is not None:
            return obstacle.problem
        if scheme.code not in CODES:
            return f"it has no kernel for the {scheme.code} code"
        return None if dtype in DTYPES else f"it takes float16, bfloat16 and float32, not {dtype}"

    def routes(self, weight: PackedWeight, gpu: Gpu, dtype: torch.dtype) -> Routes:
        return triton_routes(gpu, dtype)

    def is_proven(self, gpu: Gpu) -> bool:
        """Whether `"auto"` takes it on this GPU without a measurement."""
        return True

    def tune(self, weight: PackedWeight) -> None:
        """A slow search for better kernels for this layer, in a back end that has one."""

    def dispatch(self, weight: PackedWeight, device: torch.device, dtype: torch.dtype) -> Dispatch:
        gpu = gpu_of(device)
        return dispatch_for(weight.scheme, gpu, dtype, self.routes(weight, gpu, dtype))

    def prepare(self, weight: PackedWeight, dtype: torch.dtype, may_repack: bool) -> PackedWeight:
        # Both keep a tensor, which must not first be made in a CUDA graph's own memory pool.
        arrivals_on(weight.data.device)
        rotate(weight.data.new_zeros(weight.scheme.rotation, dtype=torch.float32), weight.scheme.rotation)
        return stored(weight)

    def _check_once(self, weight: PackedWeight, kind: Hashable, check: Callable[[], bool]) -> bool:
        key = weight.scheme, weight.layout, weight.data.device, kind
        # A check waits for the GPU, which is forbidden while a graph is being captured.
        if key not in self.checked and not is_capturing(weight.data) and check():
            self.checked.add(key)
        return key in self.checked

    def matmul(self, inputs: Tensor, weight: PackedWeight, bias: Tensor | None, int8_activations: bool) -> Tensor:
        scheme, data, columns, layout = weight
        inputs, index = inputs.contiguous(), inputs.get_device()
        if index >= 0 and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self.matmul(inputs, weight, bias, int8_activations)
        rows = min(inputs.numel() // scheme.in_features, MOST_ROWS + 1)
        key = scheme, layout, rows, inputs.dtype, index, data.data_ptr() % 16, _form(data), _form(columns), _form(bias)
        if (product := self.settled.get(key)) is not None:
            return product(inputs, weight, bias)
        return self._settle(key, rows, inputs, weight, bias)

    def _settle(self, key: Hashable, rows: int, inputs: Tensor, given: PackedWeight, bias: Tensor | None) -> Tensor:
        """The first call of its kind."""
        out_features, device = given.scheme.out_features, inputs.device
        weight = _addressable(given, device)
        if bias is not None and (bias.shape != (out_features,) or bias.device != device):
            raise ValueError(f"expected a bias of [{out_features}] on {device}, not {bias.shape} {bias.device}")
        if not rows:
            return inputs.new_empty(*inputs.shape[:-1], out_features)
        route = self.dispatch(weight, device, inputs.dtype).route(rows)
        packed_bias = None if bias is None else bias.contiguous()
        is_checked = self.check_route(route, rows, inputs.dtype, weight, packed_bias)
        product = self.product(route, weight, rows)
        outputs = product(inputs, weight, packed_bias)
        # Only after its first call, which other threads must not meet half done.
        if is_checked and weight is given and packed_bias is bias and not is_capturing(inputs):
            self.settled[key] = product
        return outputs

    def check_route(self, route: str, rows: int, dtype: torch.dtype, weight: PackedWeight, bias: Tensor | None) -> bool:
        """Checks the very kernels that such a call compiles to. Returns `False` if that had to be put off."""
        tile = batch_tile(rows) if route == BATCH else 1

        def check() -> bool:
            no_bias = None if bias is None else torch.zeros_like(bias)
            multiply = functools.partial(self.run, route, weight=weight, bias=no_bias)
            return checks.check_product(multiply, tile // 2 + 1, weight, dtype, f"its {route} kernel")

        return self._check_once(weight, (route, tile, dtype, None if bias is None else bias.dtype), check)

    def product(self, route: str, weight: PackedWeight, rows: int) -> Product:
        """For calls that are all alike."""
        if route == DENSE:
            return kernels("dense").product
        kind = {DECODE: kernels().Decode, BATCH: kernels().Batch}[route]
        return kind(weight, rows, gpu_of(weight.data.device).multiprocessors)

    def run(self, route: str, inputs: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        """One unchecked product of `inputs [rows, in]`."""
        return self.product(route, weight, len(inputs))(inputs, weight, bias)

    def routed_matmul(self, inputs: Tensor, experts: Tensor, stack: PackedWeight) -> Tensor | None:
        rows, scheme, (always, never) = inputs.shape[0], stack.scheme, ROUTED_ROWS
        affordable = ROUTED_WEIGHTS_PER_EXPERT * scheme.experts // (scheme.out_features * scheme.in_features)
        stack = _addressable(stack, inputs.device)
        with torch.cuda.device(inputs.get_device()):
            if not rows or (rows > min(max(affordable, always), never) and not is_capturing(inputs)):
                return None
            inputs, experts, last = inputs.contiguous(), experts.contiguous(), scheme.experts - 1

            def check() -> bool:
                decode = self.product(DECODE, stack, 1)
                by_last = functools.partial(decode, weight=stack, bias=None, experts=experts.new_full((1,), last))
                return checks.check_product(by_last, 1, stack.expert(last), inputs.dtype, "its kernel for experts")

            self._check_once(stack, (inputs.dtype, experts.dtype), check)
            key = scheme, rows, inputs.dtype, inputs.device, experts.dtype
            product = self.settled.get(key) or self.product(DECODE, stack, rows)
            outputs = product(inputs, stack, None, experts)
            if not is_capturing(inputs):
                self.settled[key] = product
            return outputs

    def input_gradient(self, gradient: Tensor, weight: PackedWeight) -> Tensor:
        scheme, weight = weight.scheme, _addressable(weight, gradient.device)
        if not gradient.numel():
            return gradient.new_empty(*gradient.shape[:-1], scheme.in_features)
        multiply = functools.partial(kernels("dense").input_gradient, weight=weight)
        with torch.cuda.device(gradient.get_device()):
            check = functools.partial(checks.check_gradient, multiply, weight, gradient.dtype)
            self._check_once(weight, ("gradient", gradient.dtype), check)
            return multiply(gradient.reshape(-1, scheme.out_features)).view(*gradient.shape[:-1], -1)

    def _check_dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        def check() -> bool:
            scheme, matrix = weight.scheme, weight.matrices()[-1]
            first = scheme.tiles // 2 * TILE_ROWS
            rows = torch.arange(first, min(first + TILE_ROWS, scheme.out_features), device=weight.data.device)
            with checks.failing_as("its dequantizing kernel"):
                outputs = weight.data.new_empty(*scheme.stack, len(rows), scheme.in_features, dtype=dtype)
                actual = kernels().dequantize(weight, outputs, first).view(-1, len(rows), scheme.in_features)[-1]
                expected = Backend.lookup(self, rows, stored(matrix), torch.float32)
                return checks.compare(actual, expected, "its dequantizing kernel")

        self._check_once(weight, ("dequantize", dtype), check)

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        weight = _addressable(weight, weight.data.device)
        with torch.cuda.device(weight.data.get_device()):
            self._check_dequantize(weight, dtype)
            return kernels().dequantize(weight, weight.data.new_empty(weight.scheme.shape, dtype=dtype))

    def lookup(self, indices: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        scheme, weight = weight.scheme, _addressable(weight, indices.device)
        outputs = weight.data.new_empty(*indices.shape, scheme.in_features, dtype=dtype)
        if not indices.numel():
            return outputs
        flat = indices.reshape(-1).contiguous()

        def check() -> bool:
            rows = torch.arange(scheme.out_features - 1, -1, -max(1, scheme.out_features // 7), device="cpu").to(flat)
            with checks.failing_as("its lookup kernel"):
                actual = kernels().dequantize(weight, outputs.new_empty(len(rows), scheme.in_features), 0, rows)
                expected = Backend.lookup(self, rows, stored(weight), torch.float32)
                return checks.compare(actual, expected, "its lookup kernel")

        with torch.cuda.device(indices.get_device()):
            self._check_once(weight, ("lookup", dtype), check)
            # torch rejects a bad index here, just as it does for a float embedding and without stalling the host.
            weight.data.view(-1)[:1].expand(scheme.out_features).index_select(0, flat)
            kernels().dequantize(weight, outputs.view(-1, scheme.in_features), 0, flat)
        return outputs
