"""Runs a layer's program on one call's tensors and cache."""

import ctypes
import struct
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, StaticLayer

from hf_lowbit import compat
from hf_lowbit.backends import native
from hf_lowbit.backends.native import abi, decode_abi
from hf_lowbit.backends.native.library import float_fields
from hf_lowbit.compat import LinearAttentionLayer
from hf_lowbit.engine.attention import attend_in_core, describe_heads, describe_mask, takes_mask
from hf_lowbit.engine.kv_cache import in_place
from hf_lowbit.engine.program import CrossAttention, Delegate, Program, RecurrentStates, SelfAttention, Value

# A `lowbit_step` as bytes, which costs a fraction of building its nested ctypes structures.
_pack_step = struct.Struct(abi.flat_format(decode_abi.Step)).pack
_NO_ROWS, _NO_ANGLES, _NO_KEYS, _NO_STATES = (0,) * 5, (0,) * 10, (0,) * 17, (0,) * 6
_NO_PAGING, _NO_ENCODER = (0,) * 3, (0,) * 11
_ONE = ctypes.c_float(1)
_NO_PADDING = (ctypes.addressof(_ONE), native.DTYPES[torch.float32], 0, 0, 1)
_STOCK_UPDATES = (Cache.update, StaticLayer.update)


class Angles(NamedTuple):
    cos: Tensor
    sin: Tensor
    rows: tuple[int, ...]
    fields: tuple[int, ...]


class Call(NamedTuple):
    """A layer's arguments."""

    inputs: Tensor
    cache: Any
    mask: Tensor | None
    """For attention, true where a query sees a key. For other mixers, `[batch, tokens]` and 0 for padding."""
    angles: Angles | None
    side_inputs: Tensor | None
    shared_states: MutableMapping[str, tuple[Tensor, Tensor]] | None
    options: dict[str, Any]
    encoded: tuple[int, ...] = _NO_ENCODER
    """The core's view of the encoder's keys and values."""


def takes_rows(tensor: Any, batch: int, tokens: int) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.dtype in native.DTYPES
        and tensor.shape[:-1] in ((batch, tokens), (1, tokens))
    )


def _rows(tensor: Tensor) -> tuple[int, ...]:
    (batch, _, width), (batch_stride, token_stride, _) = tensor.shape, tensor.stride()
    return tensor.data_ptr(), native.DTYPES[tensor.dtype], batch_stride * (batch > 1), token_stride, width


def describe_angles(cos: Tensor, sin: Tensor) -> Angles:
    cos, sin = cos.contiguous(), sin.contiguous()
    return Angles(cos, sin, max(cos.shape[:2], sin.shape[:2]), (*_rows(cos), *_rows(sin)))


def cache_layer(cache: Any, index: int) -> Any:
    """`None` if the cache must be reached through its own `update`."""
    if type(cache).update is not _STOCK_UPDATES[0] or "update" in vars(cache) or cache.offloading:
        return None
    while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    return cache.layers[index]


def describe_encoded(
    cross_attention: CrossAttention, cache: Cache, inputs: Tensor, bits: int | None
) -> tuple[int, ...] | None:
    """For `Call.encoded`, from the cache of the encoder's keys and values; `None` if the core cannot read it."""
    kind = len(inputs), cross_attention.heads, cross_attention.head_size, inputs.dtype, bits
    layer = in_place(cache_layer(cache, cross_attention.layer_index), *kind)
    return None if layer is None else layer.store.describe(len(layer.store), 0)


def can_keep_states(recurrent: RecurrentStates, call: Call) -> bool:
    layer = cache_layer(call.cache, recurrent.layer_index)
    if type(layer) is not LinearAttentionLayer or layer.record_past:
        return False
    if call.mask is not None and not (type(call.mask) is Tensor and call.mask.shape == call.inputs.shape[:2]):
        return False
    held = ((layer.conv_states[0], recurrent.convolution), (layer.recurrent_states[0], recurrent.recurrence))
    return all(
        state is None
        or (state.shape == (len(call.inputs), *(shape or ())) and native.takes(state) and state.is_contiguous())
        for state, shape in held
    )


def _states(recurrent: RecurrentStates, call: Call) -> tuple[int, ...]:
    layer, (batch, tokens, _) = call.cache.layers[recurrent.layer_index], call.inputs.shape
    if layer.conv_states[0] is None:
        layer.lazy_initialization(conv_states=call.inputs.new_empty((batch, *recurrent.convolution)))
    if recurrent.recurrence and layer.recurrent_states[0] is None:
        layer.lazy_initialization(
            recurrent_states=call.inputs.new_empty((batch, *recurrent.recurrence), dtype=torch.float32)
        )
    layer.has_previous_state[0] = True
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.add_(tokens)
    return (*float_fields(layer.conv_states[0]), *float_fields(layer.recurrent_states[0]))


def _claim_slots(attention: SelfAttention, call: Call, paged: tuple[Tensor, ...]) -> tuple[int, ...] | None:
    """The core's view of continuous batching's pools and of this pass's places in them."""
    (*pools, written, read), (batch, tokens, _), size = paged, call.inputs.shape, attention.head_size
    heads = (attention.keys.width // size, size)
    is_taken = (
        all(native.takes(pool) and pool.shape[1:] == heads and pool.is_contiguous() for pool in pools)
        and all(slots.is_cpu and slots.dtype == torch.int64 and slots.stride() == (1,) for slots in (written, read))
        and (batch, tokens) == (1, len(written))
        and call.mask is not None
        and takes_mask(call.mask, batch, tokens, len(read))
    )
    if not is_taken:
        return None
    keys, values = ((pool.data_ptr(), native.DTYPES[pool.dtype], 0, size, pool.stride(0)) for pool in pools)
    paging = written.data_ptr(), read.data_ptr(), min(map(len, pools))
    return (*keys, *values, len(read) - tokens, *describe_mask(call.mask), *paging)


def _claim_room(attention: SelfAttention, call: Call, bits: int | None) -> tuple[tuple[int, ...], Any] | None:
    """Where the core finds past keys and values and writes new ones, and the cache layer that holds them."""
    if attention.shared_as is not None:
        return None
    if paged := compat.paged_layer(call.cache, attention.layer_index, call.options):
        return (slots, None) if (slots := _claim_slots(attention, call, paged)) else None
    layer, mask, size = cache_layer(call.cache, attention.layer_index), call.mask, attention.head_size
    (batch, tokens, _), dtype, heads = call.inputs.shape, call.inputs.dtype, attention.keys.width // size
    if type(layer) is StaticLayer and StaticLayer.update is _STOCK_UPDATES[1]:
        if not layer.is_initialized:
            layer.lazy_initialization(*[call.inputs.new_empty((batch, heads, 0, size))] * 2)
        past, keys, tensors = int(layer.get_seq_length()), layer.max_cache_len, (layer.keys, layer.values)
        kind = ((batch, heads, keys, size), dtype, True, 1)
        if past + tokens > keys or any((t.shape, t.dtype, t.is_cpu, t.stride(3)) != kind for t in tensors):
            return None
        room = (*describe_heads(layer.keys), *describe_heads(layer.values), past)
        needs_no_mask = attention.is_causal and not past
    elif (layer := in_place(layer, batch, heads, size, dtype, bits)) is not None:
        past = layer.visible()
        room, keys = layer.store.describe(past, tokens), past + tokens
        needs_no_mask = tokens == 1 or (attention.is_causal and not past)
    else:
        return None
    # With no mask, torch lines the first query up with the first key.
    if not (needs_no_mask if mask is None else takes_mask(mask, batch, tokens, keys)):
        return None
    return (*room, *describe_mask(mask), *_NO_PAGING), layer


class _Registers:
    """Those of every row of a call, for the steps that run outside the core."""

    def __init__(self, program: Program, call: Call) -> None:
        self.call, (self.batch, self.tokens, _) = call, call.inputs.shape
        self.memory = call.inputs.new_empty(self.batch * self.tokens * program.row_floats, dtype=torch.float32)

    def _view(self, value: Value, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        offset = value.place * self.batch * self.tokens + value.start
        return self.memory.as_strided((self.batch, *shape), (self.tokens * value.stride, *strides), offset)

    def rows(self, value: Value) -> Tensor:
        return self._view(value, (self.tokens, value.width), (value.stride, 1))

    def heads(self, value: Value, size: int) -> Tensor:
        return self._view(value, (value.width // size, self.tokens, size), (size, value.stride, 1))

    def delegate(self, step: Delegate) -> None:
        call, module = self.call, step.module()
        assert module is not None
        inputs = self.rows(step.source).to(call.inputs.dtype, copy=True)
        outputs = module(inputs, call.cache, attention_mask=call.mask) if step.takes_cache else module(inputs)
        self.rows(step.target).copy_(outputs[0] if isinstance(outputs, tuple) else outputs)

    def attend(self, step: SelfAttention, operation: decode_abi.Operation) -> None:
        call, size, options = self.call, step.head_size, dict(self.call.options)
        shared: Any = call.shared_states
        if not step.keys.width:
            keys, values = shared[step.shared_as]
        else:
            extra = {"kwargs": options} if compat.CACHE_ARGUMENT == "cache" else {}
            new = [self.heads(value, size).to(call.inputs.dtype, copy=True) for value in (step.keys, step.values)]
            keys, values = call.cache.update(*new, step.layer_index, **extra)
            if step.shared_as is not None:
                shared[step.shared_as] = keys, values
        queries = self.heads(step.queries, size)
        keys, values = (t if t.stride(-1) == 1 else t.contiguous() for t in (keys, values))
        output = self._view(step.target, (self.tokens, queries.shape[1], size), (step.target.stride, size, 1))
        sinks = operation.weight.data or 0, operation.weight.bytes, operation.weight.dtype
        settings = operation.scale, step.is_causal, operation.limit, sinks
        if attend_in_core(queries, keys, values, call.mask, *settings, output) is None:
            shapes = [None if t is None else (*t.shape, t.dtype) for t in (queries, keys, values, call.mask)]
            raise RuntimeError(f"the queries, the cache's keys and values, and the mask must match, but are {shapes}")


def _run_in_parts(program: Program, call: Call, tensors: tuple[int, ...], attention: SelfAttention | None) -> None:
    """Pauses for each delegate, and for `attention`."""
    pauses: list[tuple[int, Delegate | SelfAttention]] = [*program.delegates]
    if attention:
        pauses = sorted([*pauses, (attention.operation, attention)], key=lambda pause: pause[0])
    registers, first = _Registers(program, call), 0
    for end, step in (*pauses, (len(program.operations), None)):
        packed = _pack_step(registers.batch, registers.tokens, first, end, registers.memory.data_ptr(), *tensors)
        native.check(native.core().lowbit_run(program.described, packed))
        first = end
        if isinstance(step, Delegate):
            registers.delegate(step)
        elif isinstance(step, SelfAttention):
            registers.attend(step, program.operations[end])
            first += 1


def run(program: Program, call: Call, kv_bits: int | None) -> Tensor:
    """`call.inputs` and `call.side_inputs` are contiguous."""
    inputs, attention, side = call.inputs, program.attention, call.side_inputs
    (batch, tokens, width), outputs = inputs.shape, torch.empty_like(inputs)
    layout = native.DTYPES[inputs.dtype], tokens * width, width, width
    claimed = attention and _claim_room(attention, call, kv_bits)
    if program.recurrent and call.mask is not None:
        side = call.mask.to("cpu", torch.float32)[..., None]
    tensors = (
        *(inputs.data_ptr(), *layout, outputs.data_ptr(), *layout),
        *(_rows(side) if side is not None else _NO_PADDING if program.recurrent else _NO_ROWS),
        *(call.angles.fields if call.angles else _NO_ANGLES),
        *(claimed[0] if claimed else _NO_KEYS),
        *call.encoded,
        *(_states(program.recurrent, call) if program.recurrent else _NO_STATES),
    )
    if program.delegates or (attention and not claimed):
        _run_in_parts(program, call, tensors, None if claimed else attention)
    else:
        packed = _pack_step(batch, tokens, 0, len(program.operations), 0, *tensors)
        native.check(native.core().lowbit_run(program.described, packed))
    layer: Any = claimed[1] if claimed else None
    if type(layer) is StaticLayer:
        layer.cumulative_length += tokens
    elif layer is not None:
        layer.advance(tokens)
    return outputs
