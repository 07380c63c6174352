"""The SIMD kernels of the native core."""

import functools
import warnings

import torch

from hf_lowbit.backends import native
from hf_lowbit.backends.base import Backend, Obstacle
from hf_lowbit.backends.gpus import Gpu
from hf_lowbit.backends.native.abi import CODES
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.formats.weight import PackedWeight


@functools.cache
def _warn_once(error: str) -> None:
    warnings.warn(
        f"hf_lowbit's CPU core cannot be loaded ({error}), so the slow reference back end runs instead. "
        "Reinstall hf_lowbit with a C++17 compiler on the path.",
        stacklevel=1,
    )


def _contiguous(weight: PackedWeight) -> PackedWeight:
    scheme, data, columns, _ = weight
    if data.is_contiguous() and (columns is None or columns.is_contiguous()):
        return weight
    return PackedWeight(scheme, data.contiguous(), None if columns is None else columns.contiguous())


class CpuBackend(Backend):
    name, title = "cpu", "the CPU core"
    runs_on_gpu = False

    def obstacle(self, gpu: Gpu | None) -> Obstacle | None:
        problem = native.load_error()
        return None if problem is None else Obstacle(problem, "reinstall hf_lowbit with a C++ compiler on PATH")

    def refusal(self, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type != "cpu":
            return f"the layer is on {device.type}"
        if scheme.code not in CODES:
            return f"it has no kernel for the {scheme.code} code"
        if dtype not in native.DTYPES:
            return f"it takes float32, bfloat16 and float16, not {dtype}"
        if error := native.load_error():
            _warn_once(error)
            return f"the core cannot be loaded: {error}"
        return None

    def matmul(
        self, inputs: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, int8_activations: bool
    ) -> torch.Tensor:
        if bias is not None:
            bias = (bias if bias.dtype in native.DTYPES else bias.float()).contiguous()
        return native.matmul(inputs.contiguous(), _contiguous(weight), bias, int8_activations)

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        weight.check()
        result = weight.data.new_empty(weight.scheme.shape, dtype=dtype)
        for matrix, target in zip(_contiguous(weight).matrices(), result.view(-1, *result.shape[-2:]), strict=True):
            native.dequantize(matrix, target)
        return result

    def lookup(self, indices: torch.Tensor, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        result = weight.data.new_empty((*indices.shape, weight.scheme.in_features), dtype=dtype)
        native.dequantize(_contiguous(weight), result, indices)
        return result
