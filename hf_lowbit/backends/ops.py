"""The three verbs on a packed weight: matmul, lookup and dequantize.

Each goes straight to its back end in eager mode. Autograd and `torch.compile` need a `torch.library` operator,
whose dispatch costs several times a small layer's product, so only they go through one.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hf_lowbit.backends.base import Backend, BackendFailure
from hf_lowbit.backends.layouts import stored
from hf_lowbit.backends.selection import RunOptions, choose, give_up
from hf_lowbit.formats.descriptor import descriptor_of, scheme_from_descriptor
from hf_lowbit.formats.weight import STORED, PackedWeight

Result = TypeVar("Result")


def _is_recorded() -> bool:
    return is_compiling() or torch.jit.is_tracing()


def matmul(inputs: Tensor, weight: PackedWeight, bias: Tensor | None, run: RunOptions) -> Tensor:
    """`inputs [..., in] @ weight.T + bias`, in the inputs' dtype."""
    if _is_recorded() or (
        torch.is_grad_enabled() and (inputs.requires_grad or (bias is not None and bias.requires_grad))
    ):
        return matmul_op(inputs, weight.data, weight.columns, bias, descriptor_of(weight.scheme), *run, weight.layout)
    return _matmul(inputs, weight, bias, run)


def lookup(indices: Tensor, weight: PackedWeight, dtype: torch.dtype, run: RunOptions) -> Tensor:
    """The rows `indices [...]` of the weight, as `[..., in]`."""
    if _is_recorded():
        return lookup_op(
            indices, weight.data, weight.columns, descriptor_of(weight.scheme), dtype, run.backend, weight.layout
        )
    return _lookup(indices, weight, dtype, run.backend)


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """The float weight, `scheme.shape`."""
    if _is_recorded():
        return dequantize_op(weight.data, weight.columns, descriptor_of(weight.scheme), dtype, weight.layout)
    return _dequantize(weight, dtype)


def routed_matmul(inputs: Tensor, experts: Tensor, stack: PackedWeight, run: RunOptions) -> Tensor | None:
    """Row `i` is `inputs[i] @ stack[experts[i]].T`, or zeros if there is no such expert, without stalling the host.

    Gives `None` where the caller should loop over the experts instead: on a CPU, for many rows, or under autograd.
    """
    scheme = stack.scheme
    if torch.is_grad_enabled() and inputs.requires_grad:
        return None
    if inputs.shape != (*experts.shape, scheme.in_features) or inputs.ndim != 2 or experts.device != inputs.device:
        raise ValueError(f"expected inputs of [rows, {scheme.in_features}] and an expert for each, on one device")
    return _on_backend(stack, inputs.dtype, run.backend, lambda by, weight: by.routed_matmul(inputs, experts, weight))


def prepare(weight: PackedWeight, dtype: torch.dtype, run: RunOptions, may_repack: bool) -> PackedWeight:
    """Readies and checks a layer's back end, and returns the weight in the layout that the layer should keep."""
    return _on_backend(weight, dtype, run.backend, lambda by, weight: by.prepare(weight, dtype, may_repack))


def _on_backend(
    weight: PackedWeight, dtype: torch.dtype, requested: str, work: Callable[[Backend, PackedWeight], Result]
) -> Result:
    device = weight.data.device
    while True:
        backend = choose(weight.scheme, device, dtype, requested).backend
        try:
            return work(backend, weight if backend.reads(weight.layout) else stored(weight))
        except BackendFailure as failure:
            give_up(backend, weight.scheme, device, requested, failure)


def _lookup(indices: Tensor, weight: PackedWeight, dtype: torch.dtype, requested: str) -> Tensor:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"embedding indices must be int32 or int64, not {indices.dtype}")
    return _on_backend(weight, dtype, requested, lambda by, weight: by.lookup(indices, weight, dtype))


def _dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    return _on_backend(weight, dtype, "auto", lambda by, weight: by.dequantize(weight, dtype))


def _matmul(inputs: Tensor, weight: PackedWeight, bias: Tensor | None, run: RunOptions) -> Tensor:
    scheme, dtype = weight.scheme, inputs.dtype
    if inputs.shape[-1:] != (scheme.in_features,) or not dtype.is_floating_point:
        raise ValueError(f"expected float inputs of [..., {scheme.in_features}], not {dtype} {list(inputs.shape)}")
    # `_on_backend`, written out: this runs hundreds of times a token.
    backend = choose(scheme, inputs.device, dtype, run.backend).backend
    if weight.layout != STORED and not backend.reads(weight.layout):
        weight = stored(weight)
    try:
        return backend.matmul(inputs, weight, bias, run.int8_activations)
    except BackendFailure as failure:
        give_up(backend, scheme, inputs.device, run.backend, failure)
    return _matmul(inputs, weight, bias, run)


def _weight(scheme: list[int], data: Tensor, columns: Tensor | None, layout: str) -> PackedWeight:
    return PackedWeight(scheme_from_descriptor(scheme).checked(), data, columns, layout)


@torch.library.custom_op("hf_lowbit::matmul", mutates_args=())
def matmul_op(
    inputs: Tensor,
    data: Tensor,
    columns: Tensor | None,
    bias: Tensor | None,
    scheme: list[int],
    backend: str,
    int8_activations: bool,
    layout: str,
) -> Tensor:
    return _matmul(inputs, _weight(scheme, data, columns, layout), bias, RunOptions(backend, int8_activations))


@matmul_op.register_fake
def _(inputs: Tensor, data: Tensor, columns: Any, bias: Any, scheme: list[int], *run: Any) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], scheme_from_descriptor(scheme).out_features)


def _keep_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, columns, _, ctx.scheme, _, _, ctx.layout = inputs
    ctx.save_for_backward(data, columns)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_inputs, _, _, wants_bias, *_ = ctx.needs_input_grad
    grad_inputs = grad @ dequantize_op(*ctx.saved_tensors, ctx.scheme, grad.dtype, ctx.layout) if wants_inputs else None
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if wants_bias else None
    return grad_inputs, None, None, grad_bias, None, None, None, None


matmul_op.register_autograd(_backward, setup_context=_keep_packed)


@torch.library.custom_op("hf_lowbit::lookup", mutates_args=())
def lookup_op(
    indices: Tensor,
    data: Tensor,
    columns: Tensor | None,
    scheme: list[int],
    dtype: torch.dtype,
    backend: str,
    layout: str,
) -> Tensor:
    return _lookup(indices, _weight(scheme, data, columns, layout), dtype, backend).contiguous()


@lookup_op.register_fake
def _(indices: Tensor, data: Tensor, columns: Any, scheme: list[int], dtype: torch.dtype, *run: Any) -> Tensor:
    return data.new_empty(*indices.shape, scheme_from_descriptor(scheme).in_features, dtype=dtype)


@torch.library.custom_op("hf_lowbit::dequantize", mutates_args=())
def dequantize_op(data: Tensor, columns: Tensor | None, scheme: list[int], dtype: torch.dtype, layout: str) -> Tensor:
    return _dequantize(_weight(scheme, data, columns, layout), dtype)


@dequantize_op.register_fake
def _(data: Tensor, columns: Any, scheme: list[int], dtype: torch.dtype, layout: str) -> Tensor:
    return data.new_empty(scheme_from_descriptor(scheme).shape, dtype=dtype)
