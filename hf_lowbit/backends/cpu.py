"""The SIMD kernels of the native core."""

import torch

from hf_lowbit.backends import native
from hf_lowbit.backends.base import Backend, Obstacle
from hf_lowbit.backends.gpus import Gpu
from hf_lowbit.formats.weight import PackedWeight


def _contiguous(weight: PackedWeight) -> PackedWeight:
    scheme, data, columns, _ = weight
    if data.is_contiguous() and (columns is None or columns.is_contiguous()):
        return weight
    return PackedWeight(scheme, data.contiguous(), None if columns is None else columns.contiguous())


class CpuBackend(Backend):
    name, title = "cpu", "the CPU core"
    runs_on_gpu = False
    dtypes = tuple(native.DTYPES)

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def obstacle(self, gpu: Gpu | None) -> Obstacle | None:
        if (error := native.load_error()) is None:
            return None
        return Obstacle(f"the core cannot be loaded: {error}", "reinstall hf_lowbit with a C++17 compiler on PATH")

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
