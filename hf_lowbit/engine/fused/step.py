"""Describes a call's tensors and cache to the core, and runs one layer's program on them."""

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
from hf_lowbit.engine.fused.attention import attend_in_core, describe_heads, describe_mask, takes_mask
from hf_lowbit.engine.fused.kv_cache import InPlaceLayer, in_place
from hf_lowbit.engine.fused.program import CrossAttention, Delegate, Program, RecurrentStates, SelfAttention, Value

# Packing a structure as bytes costs a fraction of building its nested ctypes structures.
_pack_step, _pack_arguments = (
    struct.Struct(abi.flat_format(one)).pack for one in (decode_abi.Step, decode_abi.Arguments)
)
_NO_ROWS, _NO_PAGING = (0,) * 5, (0,) * 3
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
    encoded: InPlaceLayer | None = None
    """The encoder's keys and values."""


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


def describe_arguments(program: Program, call: Call, paging: tuple[int, ...] = _NO_PAGING) -> decode_abi.Arguments:
    side = _rows(call.side_inputs) if call.side_inputs is not None else _NO_PADDING if program.recurrent else _NO_ROWS
    mask = call.mask if program.attention else None
    masking = *describe_mask(mask), 0 if mask is None else mask.shape[3]
    angles = call.angles.fields if call.angles else _NO_ROWS * 2
    return decode_abi.Arguments.from_buffer_copy(_pack_arguments(*side, *angles, *masking, *paging))


def forward(
    layers: ctypes.Array[Any],
    segments: ctypes.Array[decode_abi.Segment],
    states: tuple[Tensor, Tensor, Tensor],
    part: tuple[int, int, int] = (0, 0, 0),
) -> int:
    """The one native call of a step. `states` are its contiguous inputs, hidden states and outputs."""
    batch, tokens, width = states[0].shape
    layout = native.DTYPES[states[0].dtype], tokens * width, width, width
    rows = (*(states[0].data_ptr(), *layout), *(states[1].data_ptr(), *layout), *(states[2].data_ptr(), *layout))
    counts = ctypes.sizeof(layers) // ctypes.sizeof(decode_abi.Layer), len(segments)
    addresses = ctypes.addressof(layers), ctypes.addressof(segments)
    return native.core().lowbit_forward(_pack_step(batch, tokens, *addresses, *counts, *rows, *part))


def has_plain_update(cache: Any) -> bool:
    return type(cache).update is _STOCK_UPDATES[0] and "update" not in vars(cache) and not cache.offloading


def cache_layer(cache: Any, index: int) -> Any:
    """`None` if the cache must be reached through its own `update`."""
    if not has_plain_update(cache):
        return None
    while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    return cache.layers[index]


def in_place_layer(
    attention: SelfAttention | CrossAttention, cache: Cache, batch: int, dtype: torch.dtype, bits: int | None
) -> InPlaceLayer | None:
    """The layer of the cache that this attention reads; `None` if the core cannot."""
    layer = cache_layer(cache, attention.layer_index)
    return in_place(layer, batch, attention.key_heads, attention.head_size, dtype, bits)


def can_keep_states(recurrent: RecurrentStates, cache: Any, batch: int) -> bool:
    layer = cache_layer(cache, recurrent.layer_index)
    if type(layer) is not LinearAttentionLayer or layer.record_past:
        return False
    held = ((layer.conv_states[0], recurrent.convolution), (layer.recurrent_states[0], recurrent.recurrence))
    return all(
        state is None or (state.shape == (batch, *(shape or ())) and native.takes(state) and state.is_contiguous())
        for state, shape in held
    )


def claim_states(
    recurrent: RecurrentStates, cache: Any, batch: int, tokens: int, like: Tensor, memory: decode_abi.Memory
) -> None:
    """Points `memory` at the cache's states, which the core is about to update."""
    layer = cache.layers[recurrent.layer_index]
    if layer.conv_states[0] is None:
        layer.lazy_initialization(conv_states=like.new_empty((batch, *recurrent.convolution)))
    if recurrent.recurrence and layer.recurrent_states[0] is None:
        layer.lazy_initialization(recurrent_states=like.new_empty((batch, *recurrent.recurrence), dtype=torch.float32))
    layer.has_previous_state[0] = True
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.add_(tokens)
    memory.convolution_state = float_fields(layer.conv_states[0])
    memory.recurrent_state = float_fields(layer.recurrent_states[0])


def mask_fits(attention: SelfAttention, call: Call, past: int, keys: int | None = None) -> bool:
    """Whether the call's mask means the same to the core, on top of `past` tokens. A static cache has more `keys`."""
    batch, tokens, _ = call.inputs.shape
    if call.mask is not None:
        return takes_mask(call.mask, batch, tokens, keys or past + tokens)
    # With no mask, torch lines the first query up with the first key.
    return (attention.is_causal and not past) or (tokens == 1 and not keys)


def window_fits(call: Call, layer: InPlaceLayer) -> bool:
    """With no mask, torch shows a prompt's tokens all earlier ones, whatever window the cache has."""
    return call.mask is not None or not 0 < layer.store.state.window < call.inputs.shape[1]


class _Room(NamedTuple):
    """Where the core finds past keys and values, and writes new ones."""

    state: decode_abi.Cache
    layer: Any = None
    paging: tuple[int, ...] = _NO_PAGING


def _room_in_pools(attention: SelfAttention, call: Call, paged: tuple[Tensor, ...]) -> _Room | None:
    """Those of continuous batching."""
    (*pools, written, read), (batch, tokens, _), size = paged, call.inputs.shape, attention.head_size
    heads = attention.key_heads, size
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
    return _Room(decode_abi.Cache(keys, values, 0, len(read) - tokens, len(read)), paging=paging)


def _room_in_static(attention: SelfAttention, call: Call, layer: StaticLayer) -> _Room | None:
    (batch, tokens, _), heads, size = call.inputs.shape, attention.key_heads, attention.head_size
    if not layer.is_initialized:
        layer.lazy_initialization(*[call.inputs.new_empty((batch, heads, 0, size))] * 2)
    past, keys, tensors = int(layer.get_seq_length()), layer.max_cache_len, (layer.keys, layer.values)
    kind = ((batch, heads, keys, size), call.inputs.dtype, True, 1)
    if past + tokens > keys or any((t.shape, t.dtype, t.is_cpu, t.stride(3)) != kind for t in tensors):
        return None
    state = decode_abi.Cache(*map(describe_heads, tensors), 0, past, keys)
    return _Room(state, layer) if mask_fits(attention, call, past, keys) else None


def _find_room(attention: SelfAttention, call: Call, bits: int | None) -> _Room | None:
    if attention.shared_as is not None:
        return None
    if paged := compat.paged_layer(call.cache, attention.layer_index, call.options):
        return _room_in_pools(attention, call, paged)
    layer, (batch, tokens, _) = cache_layer(call.cache, attention.layer_index), call.inputs.shape
    if type(layer) is StaticLayer and StaticLayer.update is _STOCK_UPDATES[1]:
        return _room_in_static(attention, call, layer)
    layer = in_place_layer(attention, call.cache, batch, call.inputs.dtype, bits)
    if layer is None or not mask_fits(attention, call, layer.visible()) or not window_fits(call, layer):
        return None
    layer.reserve(tokens)
    return _Room(layer.store.state, layer)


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


def _run_in_parts(program: Program, call: Call, step: tuple[Any, ...], attention: SelfAttention | None) -> None:
    """Pauses for each delegate, and for `attention`."""
    pauses: list[tuple[int, Delegate | SelfAttention]] = [*program.delegates]
    if attention:
        pauses = sorted([*pauses, (attention.operation, attention)], key=lambda pause: pause[0])
    registers, first = _Registers(program, call), 0
    for end, pause in (*pauses, (len(program.operations), None)):
        native.check(forward(*step, part=(registers.memory.data_ptr(), first, end)))  # type: ignore[misc]
        first = end
        if isinstance(pause, Delegate):
            registers.delegate(pause)
        elif isinstance(pause, SelfAttention):
            registers.attend(pause, program.operations[end])
            first += 1


def run(program: Program, call: Call, kv_bits: int | None) -> Tensor:
    """One layer, on any cache. `call.inputs` and `call.side_inputs` are contiguous."""
    (batch, tokens, _), outputs, attention = call.inputs.shape, torch.empty_like(call.inputs), program.attention
    room, memory = _find_room(attention, call, kv_bits) if attention else None, decode_abi.Memory()
    if room:
        memory.cache = ctypes.pointer(room.state)
    if call.encoded is not None:
        memory.encoder_cache = ctypes.pointer(call.encoded.store.state)
    if program.recurrent:
        claim_states(program.recurrent, call.cache, batch, tokens, call.inputs, memory)
    arguments = describe_arguments(program, call, room.paging if room else _NO_PAGING)
    layer = decode_abi.Layer(ctypes.addressof(program.described), ctypes.addressof(arguments))
    segment = decode_abi.Segment(batch, tokens, tokens > decode_abi.MOST_DECODED_TOKENS, ctypes.addressof(memory))
    step = (decode_abi.Layer * 1)(layer), (decode_abi.Segment * 1)(segment), (call.inputs, outputs, outputs)
    if program.delegates or (attention and not room):
        _run_in_parts(program, call, step, None if room else attention)
    else:
        native.check(forward(*step))
    if room and type(room.layer) is StaticLayer:
        room.layer.cumulative_length += tokens
    elif room and room.layer is not None:
        room.layer.forget()
    return outputs
