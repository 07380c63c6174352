"""The three verbs on a packed weight: matmul, lookup and dequantize.

Each goes straight to its back end in eager mode. Autograd and `torch.compile` need a `torch.library` operator,
whose dispatch costs several times a small layer's product, so only they go through one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hf_lowbit.backends.selection import RunOptions, choose
from hf_lowbit.packing import PackedWeight
from hf_lowbit.scheme import Scheme


def matmul(inputs: Tensor, weight: PackedWeight, bias: Tensor | None, run: RunOptions) -> Tensor:
    """`inputs [..., in] @ weight.T + bias`, in the inputs' dtype."""
    if is_compiling() or (
        torch.is_grad_enabled() and (inputs.requires_grad or (bias is not None and bias.requires_grad))
    ):
        return matmul_op(inputs, weight.data, weight.column_scale, bias, list(weight.scheme), *run)
    return _matmul(inputs, weight, bias, run)


def lookup(indices: Tensor, weight: PackedWeight, dtype: torch.dtype, run: RunOptions) -> Tensor:
    """The rows `indices [...]` of the weight, as `[..., in]`."""
    if is_compiling():
        return lookup_op(indices, weight.data, weight.column_scale, list(weight.scheme), dtype, run.backend)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"embedding indices must be int32 or int64, not {indices.dtype}")
    return choose(weight.scheme, weight.data.device, dtype, run.backend).backend.lookup(indices, weight, dtype)


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """The float weight, `scheme.shape`."""
    if is_compiling():
        return dequantize_op(weight.data, weight.column_scale, list(weight.scheme), dtype)
    return choose(weight.scheme, weight.data.device, dtype, "auto").backend.dequantize(weight, dtype)


def _matmul(inputs: Tensor, weight: PackedWeight, bias: Tensor | None, run: RunOptions) -> Tensor:
    scheme, dtype = weight.scheme, inputs.dtype
    if inputs.shape[-1:] != (scheme.in_features,) or not dtype.is_floating_point:
        raise ValueError(f"expected float inputs of [..., {scheme.in_features}], not {dtype} {list(inputs.shape)}")
    backend = choose(scheme, inputs.device, dtype, run.backend).backend
    return backend.matmul(inputs, weight, bias, run.int8_activations)


def _weight(scheme: list[int], data: Tensor, column_scale: Tensor | None) -> PackedWeight:
    return PackedWeight(Scheme(*scheme).checked(), data, column_scale)


@torch.library.custom_op("hf_lowbit::matmul", mutates_args=())
def matmul_op(
    inputs: Tensor,
    data: Tensor,
    column_scale: Tensor | None,
    bias: Tensor | None,
    scheme: list[int],
    backend: str,
    int8_activations: bool,
) -> Tensor:
    return _matmul(inputs, _weight(scheme, data, column_scale), bias, RunOptions(backend, int8_activations))


@matmul_op.register_fake
def _(inputs: Tensor, data: Tensor, column_scale: Any, bias: Any, scheme: list[int], *run: Any) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], Scheme(*scheme).out_features)


def _keep_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, column_scale, _, ctx.scheme, *_ = inputs
    ctx.save_for_backward(data, column_scale)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_inputs, _, _, wants_bias, *_ = ctx.needs_input_grad
    grad_inputs = grad @ dequantize_op(*ctx.saved_tensors, ctx.scheme, grad.dtype) if wants_inputs else None
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if wants_bias else None
    return grad_inputs, None, None, grad_bias, None, None, None


matmul_op.register_autograd(_backward, setup_context=_keep_packed)


@torch.library.custom_op("hf_lowbit::lookup", mutates_args=())
def lookup_op(
    indices: Tensor, data: Tensor, column_scale: Tensor | None, scheme: list[int], dtype: torch.dtype, backend: str
) -> Tensor:
    weight = _weight(scheme, data, column_scale)
    return choose(weight.scheme, data.device, dtype, backend).backend.lookup(indices, weight, dtype).contiguous()


@lookup_op.register_fake
def _(indices: Tensor, data: Tensor, column_scale: Any, scheme: list[int], dtype: torch.dtype, backend: str) -> Tensor:
    return data.new_empty(*indices.shape, Scheme(*scheme).in_features, dtype=dtype)


@torch.library.custom_op("hf_lowbit::dequantize", mutates_args=())
def dequantize_op(data: Tensor, column_scale: Tensor | None, scheme: list[int], dtype: torch.dtype) -> Tensor:
    weight = _weight(scheme, data, column_scale)
    return choose(weight.scheme, data.device, dtype, "auto").backend.dequantize(weight, dtype)


@dequantize_op.register_fake
def _(data: Tensor, column_scale: Any, scheme: list[int], dtype: torch.dtype) -> Tensor:
    return data.new_empty(Scheme(*scheme).shape, dtype=dtype)
