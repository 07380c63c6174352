"""Many rows: the codes are widened a strip at a time for torch's own matmul, and the inputs are transformed."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hf_lowbit.backends.triton import launch
from hf_lowbit.formats.scheme import TILE_ROWS
from hf_lowbit.formats.weight import PackedWeight, column_factors

STRIP_WEIGHTS = 1 << 27
"""Widened at a time, so that a large output head needs no float copy of itself."""


def _gain(weight: PackedWeight, dtype: torch.dtype) -> Tensor | None:
    """The largest column scale's bits. float16 has no room for those scales, so that much moves to the weights."""
    if dtype != torch.float16 or (factors := column_factors(weight)) is None:
        return None
    return torch.linalg.vector_norm(factors, torch.inf, keepdim=True).view(torch.int16)


def _strips(weight: PackedWeight, dtype: torch.dtype, gain: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """Each overwrites the last."""
    total, width = weight.scheme.out_features, weight.scheme.padded_in
    step = max(1, STRIP_WEIGHTS // (TILE_ROWS * width)) * TILE_ROWS
    buffer = weight.data.new_empty(min(step, total), width, dtype=dtype)
    for first in range(0, total, step):
        yield (
            slice(first, first + step),
            launch.dequantize(weight, buffer[: total - first], first, coded=True, gain=gain),
        )


def matmul(inputs: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    scheme, rows = weight.scheme, inputs.numel() // weight.scheme.in_features
    outputs = inputs.new_empty(*inputs.shape[:-1], scheme.out_features)
    with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
        gain, stream = _gain(weight, inputs.dtype), launch.stream_query(inputs.device)()
        transformed, _ = launch.Transform(weight, rows, scheme.padded_in)(inputs, weight, stream, gain)
        for columns, strip in _strips(weight, inputs.dtype, gain):
            target = outputs.view(rows, -1)[:, columns]
            if bias is None:
                torch.mm(transformed, strip.T, out=target)
            else:
                torch.addmm(bias[columns].to(inputs.dtype), transformed, strip.T, out=target)
    return outputs


def input_gradient(gradient: Tensor, weight: PackedWeight) -> Tensor:
    """`gradient [rows, out] @ weight`."""
    coded = gradient.new_empty(len(gradient), weight.scheme.padded_in)
    with torch.no_grad(), torch.autocast(gradient.device.type, enabled=False):
        gain = _gain(weight, gradient.dtype)
        for columns, strip in _strips(weight, gradient.dtype, gain):
            coded.addmm_(gradient[:, columns], strip, beta=min(columns.start, 1))
    return launch.restore_gradient(coded, weight, gain)
