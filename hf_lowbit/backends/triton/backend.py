"""Triton kernels for every width, on NVIDIA and AMD GPUs."""

import functools
import os
import sys
from collections.abc import Callable, Hashable
from types import ModuleType

import torch
from torch import Tensor

from hf_lowbit.backends.base import Backend, Obstacle
from hf_lowbit.backends.layouts import LAYOUTS, check_in_layout, stored
from hf_lowbit.backends.triton import checks
from hf_lowbit.backends.triton.dispatch import BATCH, DECODE, DENSE, Dispatch, Routes, dispatch_for
from hf_lowbit.backends.triton.row_major import RowMajor
from hf_lowbit.formats.scheme import TILE_ROWS, Scheme
from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.machine import gpus
from hf_lowbit.machine.gpus import Gpu

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INTERPRETER = Gpu("Triton's interpreter", 0, 8.0, multiprocessors=1)
OLDEST_CAPABILITY = 7.0
DENSE_STRIP_WEIGHTS = 1 << 27
"""The dense route dequantizes this many at a time, so that a large output head needs no float copy of itself."""
ROUTED_ROWS = (16, 1024)
ROUTED_WEIGHTS_PER_EXPERT = 1 << 28
"""About what a GPU reads in the time that a loop on the host spends on one expert."""


@functools.cache
def kernels() -> ModuleType:
    with checks.failing_as("importing Triton"):
        from hf_lowbit.backends.triton import launch

    return launch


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


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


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


class TritonBackend(Backend):
    name, title = "triton", "Triton"
    runs_on_gpu = True

    def __init__(self) -> None:
        self.checked: set[Hashable] = set()

    def forget(self) -> None:
        self.checked.clear()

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
        return None if dtype in DTYPES else f"it takes float16, bfloat16 and float32, not {dtype}"

    def routes(self, weight: PackedWeight, gpu: Gpu, dtype: torch.dtype) -> Routes:
        return triton_routes(gpu, dtype)

    def tune(self, weight: PackedWeight) -> None:
        """A slow search for better kernels for this layer, in a back end that has one."""

    def dispatch(self, weight: PackedWeight, device: torch.device, dtype: torch.dtype) -> Dispatch:
        gpu = gpu_of(device)
        return dispatch_for(weight.scheme, gpu, dtype, self.routes(weight, gpu, dtype))

    def prepare(self, weight: PackedWeight, dtype: torch.dtype, may_repack: bool) -> PackedWeight:
        weight = stored(weight)
        # Run now, a Triton that cannot compile here fails while the model loads.
        self.lookup(weight.data.new_zeros(1, dtype=torch.int64), weight.matrices()[0], dtype)
        return weight

    def _check_once(self, weight: PackedWeight, kind: Hashable, check: Callable[[], bool]) -> None:
        key = weight.scheme, weight.layout, weight.data.device, kind
        # A check waits for the GPU, which is forbidden while a graph is being captured.
        if key not in self.checked and not _is_capturing(weight.data) and check():
            self.checked.add(key)

    def matmul(self, inputs: Tensor, weight: PackedWeight, bias: Tensor | None, int8_activations: bool) -> Tensor:
        scheme, device = weight.scheme, inputs.device
        weight = _addressable(weight, device)
        if bias is not None:
            if bias.shape != (scheme.out_features,) or bias.device != device:
                raise ValueError(
                    f"expected a bias of [{scheme.out_features}] on {device}, not {bias.shape} {bias.device}"
                )
            bias = bias.contiguous()
        shape = (*inputs.shape[:-1], scheme.out_features)
        flat = inputs.reshape(-1, scheme.in_features).contiguous()
        if not flat.shape[0]:
            return inputs.new_empty(shape)
        route = self.dispatch(weight, device, inputs.dtype).route(flat.shape[0])
        with torch.cuda.device(inputs.get_device()):
            self.check_route(route, flat, weight, bias)
            # Not a view, which autograd would not let a caller of the operator change in place.
            return self.run(route, flat, weight, bias).resize_(shape)

    def check_route(self, route: str, inputs: Tensor, weight: PackedWeight, bias: Tensor | None) -> None:
        """Checks the very kernel that these arguments compile to."""
        if route == DENSE:
            return self._check_dequantize(weight, inputs.dtype)
        tile = kernels().batch_tile(inputs.shape[0]) if route == BATCH else 1

        def check() -> bool:
            no_bias = None if bias is None else torch.zeros_like(bias)
            multiply = functools.partial(self.run, route, weight=weight, bias=no_bias)
            return checks.check_product(multiply, tile // 2 + 1, weight, inputs.dtype, f"its {route} kernel")

        self._check_once(weight, (route, tile, inputs.dtype, bias is None), check)

    def run(self, route: str, inputs: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        """`[rows, out]` by the given route, for contiguous `inputs [rows, in]` on the current device."""
        if route == DENSE:
            return self._dense(inputs, weight, bias)
        multiply = {DECODE: kernels().decode, BATCH: kernels().batch}[route]
        return multiply(inputs, weight, bias, gpu_of(inputs.device).multiprocessors)

    def _dense(self, inputs: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        out_features, in_features = weight.scheme.shape
        step = max(1, DENSE_STRIP_WEIGHTS // (TILE_ROWS * in_features)) * TILE_ROWS
        outputs = inputs.new_empty(inputs.shape[0], out_features)
        buffer = inputs.new_empty(min(step, out_features), in_features)
        with torch.no_grad():
            for first in range(0, out_features, step):
                strip = kernels().dequantize(weight, buffer[: out_features - first], first).T
                target = outputs[:, first : first + step]
                if bias is None:
                    torch.mm(inputs, strip, out=target)
                else:
                    torch.addmm(bias[first : first + step].to(inputs.dtype), inputs, strip, out=target)
        return outputs

    def routed_matmul(self, inputs: Tensor, experts: Tensor, stack: PackedWeight) -> Tensor | None:
        rows, scheme, (always, never) = inputs.shape[0], stack.scheme, ROUTED_ROWS
        affordable = ROUTED_WEIGHTS_PER_EXPERT * scheme.experts // (scheme.out_features * scheme.in_features)
        stack = _addressable(stack, inputs.device)
        with torch.cuda.device(inputs.get_device()):
            if not rows or (rows > min(max(affordable, always), never) and not _is_capturing(inputs)):
                return None
            multiprocessors, last = gpu_of(inputs.device).multiprocessors, scheme.experts - 1

            def multiply(values: Tensor, chosen: Tensor) -> Tensor:
                return kernels().decode(values, stack, None, multiprocessors, chosen)

            def check() -> bool:
                by_last = functools.partial(multiply, chosen=experts.new_full((1,), last))
                return checks.check_product(by_last, 1, stack.expert(last), inputs.dtype, "its kernel for experts")

            self._check_once(stack, inputs.dtype, check)
            return multiply(inputs.contiguous(), experts.contiguous())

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

        self._check_once(weight, (DENSE, dtype), check)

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
