"""Triton kernels for every width, on NVIDIA and AMD GPUs."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Hashable
from types import ModuleType

import torch
from torch import Tensor

from hf_lowbit.backends import checks, gpus
from hf_lowbit.backends.base import Backend, GpuBackend, Kernel, Obstacle
from hf_lowbit.backends.dispatch import BATCH, DECODE, DENSE, MOST_ROWS, Dispatch, Routes, batch_tile
from hf_lowbit.backends.gpus import Gpu, gpu_of
from hf_lowbit.backends.layouts import check_in_layout, stored
from hf_lowbit.backends.triton.split_k import counters_on, is_capturing
from hf_lowbit.formats.rotation import rotate
from hf_lowbit.formats.scheme import TILE_ROWS
from hf_lowbit.formats.weight import PackedWeight

OLDEST_CAPABILITY = 7.0
ROUTED_ROWS = (16, 1024)
ROUTED_WEIGHTS_PER_EXPERT = 1 << 28
"""About what a GPU reads in the time that a loop on the host spends on one expert."""


@functools.cache
def kernels(module: str = "launch") -> ModuleType:
    """A module that imports Triton."""
    with checks.failing_as("importing Triton"):
        return importlib.import_module(f"{__package__}.{module}")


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


class TritonBackend(GpuBackend):
    name, title = "triton", "Triton"
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32)

    def __init__(self) -> None:
        self.checked: set[Hashable] = set()
        self.kernel_cache: dict[Hashable, Kernel] = {}
        """By all that a call's checks, route, grid and compiled kernels depend on."""

    def forget(self) -> None:
        self.checked.clear()
        self.kernel_cache.clear()

    def obstacle(self, gpu: Gpu | None) -> Obstacle | None:
        if gpu is not None and not gpu.is_amd and gpu.compute_capability < OLDEST_CAPABILITY:
            return Obstacle(f"it needs sm_70 or newer, not {gpu.architecture}")
        if not gpus.is_installed("triton"):
            package = "triton-windows" if sys.platform == "win32" else "triton"
            return Obstacle("Triton is not installed", f"pip install {package}")
        return None

    def runs_on(self, device: torch.device) -> bool:
        return super().runs_on(device) or is_interpreted(device)

    def reads(self, layout: str) -> bool:
        return True

    def routes(self, weight: PackedWeight, gpu: Gpu, dtype: torch.dtype) -> Routes:
        return triton_routes(gpu, dtype)

    def prepare(self, weight: PackedWeight, dtype: torch.dtype, may_repack: bool) -> PackedWeight:
        # Both keep a tensor, which must not first be made in a CUDA graph's own memory pool.
        counters_on(weight.data.device)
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
        if (kernel := self.kernel_cache.get(key)) is not None:
            return kernel(inputs, weight, bias)
        return self._first_matmul(key, rows, inputs, weight, bias)

    def _first_matmul(
        self, key: Hashable, rows: int, inputs: Tensor, given: PackedWeight, bias: Tensor | None
    ) -> Tensor:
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
        kernel = self.kernel(route, weight, rows)
        outputs = kernel(inputs, weight, packed_bias)
        # Only after its first call, which other threads must not meet half done.
        if is_checked and weight is given and packed_bias is bias and not is_capturing(inputs):
            self.kernel_cache[key] = kernel
        return outputs

    def check_route(self, route: str, rows: int, dtype: torch.dtype, weight: PackedWeight, bias: Tensor | None) -> bool:
        """Checks the very kernels that such a call compiles to. Returns `False` if that had to be put off."""
        tile = batch_tile(rows) if route == BATCH else 1

        def multiply(inputs: Tensor) -> Tensor:
            no_bias = None if bias is None else torch.zeros_like(bias)
            return self.kernel(route, weight, len(inputs))(inputs, weight, no_bias)

        check = functools.partial(checks.check_matmul, multiply, tile // 2 + 1, weight, dtype, f"its {route} kernel")
        return self._check_once(weight, (route, tile, dtype, None if bias is None else bias.dtype), check)

    def kernel(self, route: str, weight: PackedWeight, rows: int) -> Kernel:
        if route == DENSE:
            return kernels("dense").matmul
        kind = {DECODE: kernels().Decode, BATCH: kernels().Batch}[route]
        return kind(weight, rows, gpu_of(weight.data.device).multiprocessors)

    def routed_matmul(self, inputs: Tensor, experts: Tensor, stack: PackedWeight) -> Tensor | None:
        rows, scheme, (always, never) = inputs.shape[0], stack.scheme, ROUTED_ROWS
        affordable = ROUTED_WEIGHTS_PER_EXPERT * scheme.experts // (scheme.out_features * scheme.in_features)
        stack = _addressable(stack, inputs.device)
        with torch.cuda.device(inputs.get_device()):
            if not rows or (rows > min(max(affordable, always), never) and not is_capturing(inputs)):
                return None
            inputs, experts, last = inputs.contiguous(), experts.contiguous(), scheme.experts - 1

            def check() -> bool:
                decode = self.kernel(DECODE, stack, 1)
                by_last = functools.partial(decode, weight=stack, bias=None, experts=experts.new_full((1,), last))
                return checks.check_matmul(by_last, 1, stack.expert(last), inputs.dtype, "its kernel for experts")

            self._check_once(stack, (inputs.dtype, experts.dtype), check)
            key = scheme, rows, inputs.dtype, inputs.device, experts.dtype
            kernel = self.kernel_cache.get(key) or self.kernel(DECODE, stack, rows)
            outputs = kernel(inputs, stack, None, experts)
            if not is_capturing(inputs):
                self.kernel_cache[key] = kernel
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

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        scheme, weight = weight.scheme, _addressable(weight, weight.data.device)

        def check() -> bool:
            first = scheme.tiles // 2 * TILE_ROWS
            rows = torch.arange(first, min(first + TILE_ROWS, scheme.out_features), device=weight.data.device)
            with checks.failing_as("its dequantizing kernel"):
                outputs = weight.data.new_empty(*scheme.stack, len(rows), scheme.in_features, dtype=dtype)
                actual = kernels().dequantize(weight, outputs, first).view(-1, len(rows), scheme.in_features)[-1]
                expected = Backend.lookup(self, rows, stored(weight.matrices()[-1]), torch.float32)
                return checks.compare(actual, expected, "its dequantizing kernel")

        with torch.cuda.device(weight.data.get_device()):
            self._check_once(weight, ("dequantize", dtype), check)
            return kernels().dequantize(weight, weight.data.new_empty(scheme.shape, dtype=dtype))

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
