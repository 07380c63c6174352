"""Runs all of a model's decoder layers on a ragged batch in one native call, with no Python for each layer."""

import ctypes
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache

from hf_lowbit.backends import native
from hf_lowbit.backends.native import decode_abi
from hf_lowbit.engine.fused import step
from hf_lowbit.engine.fused.binding import NotCopied, has_own_hooks, implementations
from hf_lowbit.engine.fused.kv_cache import InPlaceLayer, has_stock_updates
from hf_lowbit.engine.fused.preparing import Prepared
from hf_lowbit.engine.fused.ragged import Segment
from hf_lowbit.engine.fused.snapshot import Snapshot

_state_of = operator.attrgetter("store.state")


class StackPlan:
    """The layers' programs, for inputs of one width and dtype."""

    def __init__(self, prepared: Sequence[Prepared]) -> None:
        self.programs, self.kv_bits = [one.program for one in prepared], [one.kv_bits for one in prepared]
        self.proofs = [one.proof for one in prepared]
        self.addresses = [ctypes.addressof(program.described) for program in self.programs]
        self.recurrent = [(index, one.recurrent) for index, one in enumerate(self.programs) if one.recurrent]


class StackBinding(NotCopied):
    """The bindings of all layers, for as long as none of them changes."""

    def __init__(self, stack: Any) -> None:
        self.bindings = [layer.binding() for layer in stack]
        self.snapshot = Snapshot(stack)
        # The layers' attention modules each have a stand-in for the same config.
        configs = (config for binding in self.bindings for config in binding.configs)
        self._configs = [*{id(vars(config).get("original", config)): config for config in configs}.values()]
        self._implementations = implementations(self._configs)
        # A hook, or a layer's own `forward`, could change a later layer on the way.
        self.is_plain = not any(has_own_hooks(layer) or "forward" in vars(layer) for layer in stack) and not any(
            binding.obstacle for binding in self.bindings
        )
        self.by_layer = dict(zip(map(id, stack), self.bindings, strict=True)) if self.is_plain else {}
        self.plans: dict[Hashable, StackPlan] = {}
        self.is_about_to_run = False

    def is_current(self, stack: nn.Module) -> bool:
        return self.snapshot.is_current(stack) and implementations(self._configs) == self._implementations

    def add_plan(self, key: Hashable, prepared: Sequence[Prepared]) -> StackPlan:
        self.snapshot.watch(storage() for one in prepared for storage in one.program.storages)
        return self.plans.setdefault(key, StackPlan(prepared))


def _parts(cache: Any) -> tuple[Any, ...]:
    return (cache.self_attention_cache, cache.cross_attention_cache) if type(cache) is EncoderDecoderCache else (cache,)


def _layout(cache: Any) -> list[Any]:
    """Differs once a layer of the cache is replaced, converted or given a method of its own."""
    layers = [layer for part in _parts(cache) for layer in part.layers]
    plain = [*map(step.has_plain_update, _parts(cache)), has_stock_updates()]
    return [plain, [*map(id, layers)], [*map(type, layers)], [*map(len, map(vars, layers))]]


class _Memories(NotCopied):
    """The core's view of what one cache keeps for each layer."""

    def __init__(self, plan: StackPlan, sequences: int) -> None:
        self.plan, self.sequences = plan, sequences
        self.table = (decode_abi.Memory * len(plan.programs))()
        self.attended: dict[int, InPlaceLayer] = {}
        self._held: list[InPlaceLayer] = []

    def fill(self, cache: Any, dtype: torch.dtype) -> bool:
        """False if the core cannot write to this cache."""
        own, shared = _parts(cache)[0], dict[str | None, InPlaceLayer]()
        for index, (program, bits) in enumerate(zip(self.plan.programs, self.plan.kv_bits, strict=True)):
            if (attention := program.attention) is None:
                continue
            if attention.keys.width:
                layer = step.in_place_layer(attention, own, self.sequences, dtype, bits)
                if layer in self.attended.values():  # two layers have one `layer_idx`, and room is made for one
                    return False
            else:
                layer = shared.get(attention.shared_as)
            if layer is None:
                return False
            shared[attention.shared_as] = self.attended[index] = layer
            self.table[index].cache = self._point_at(layer)
            if cross := program.cross_attention:
                encoded = step.in_place_layer(cross, _parts(cache)[1], self.sequences, dtype, bits)
                if encoded is None or not cache.is_updated.get(cross.layer_index):
                    return False
                self.table[index].encoder_cache = self._point_at(encoded)
        self._layout, self._states = _layout(cache), [*map(_state_of, self._held)]
        return True

    def _point_at(self, layer: InPlaceLayer) -> Any:
        self._held.append(layer)
        return ctypes.pointer(layer.store.state)

    def is_current(self, cache: Any, plan: StackPlan, sequences: int) -> bool:
        return (
            (plan, sequences) == (self.plan, self.sequences)
            and _layout(cache) == self._layout
            and [*map(_state_of, self._held)] == self._states
        )


def _memories(plan: StackPlan, segment: Segment, dtype: torch.dtype) -> _Memories | None:
    cache, sequences = segment.cache, segment.sequences
    memories = vars(cache).get("_lowbit_memories")
    if not (memories and memories.is_current(cache, plan, sequences)):
        if not (memories := _Memories(plan, sequences)).fill(cache, dtype):
            return None
        vars(cache)["_lowbit_memories"] = memories
    return memories if all(step.can_keep_states(one, cache, sequences) for _, one in plan.recurrent) else None


def run_stack(
    plan: StackPlan,
    inputs: Tensor,
    segments: Sequence[Segment],
    leaders: Sequence[int],
    prepared: dict[int, Prepared],
    has_masks: bool,
) -> tuple[Tensor, Tensor] | None:
    """The last layer's inputs and outputs; or `None`, with no cache changed, if the core cannot write to one of them.

    Each layer has the arguments of its leader, which is the first to be called alike and is among the `prepared`.
    """
    tables = [table for segment in segments if (table := _memories(plan, segment, inputs.dtype))]
    if len(tables) < len(segments):
        return None
    for index, (program, call, *_) in prepared.items() if has_masks else ():
        if program.attention:
            held = tables[0].attended[index]
            if not (step.mask_fits(program.attention, call, held.visible()) and step.window_fits(call, held)):
                return None
    arguments = {index: step.describe_arguments(one.program, one.call) for index, one in prepared.items()}
    addresses = map(ctypes.addressof, map(arguments.__getitem__, leaders))
    layers = (ctypes.c_void_p * (2 * len(leaders)))()
    layers[:] = [*itertools.chain(*zip(plan.addresses, addresses, strict=True))]
    described = (decode_abi.Segment * len(segments))()
    for place, (segment, table) in enumerate(zip(segments, tables, strict=True)):
        described[place] = decode_abi.Segment(
            segment.sequences, segment.tokens, segment.is_prefill, ctypes.addressof(table.table)
        )
        for index, states in plan.recurrent:
            step.claim_states(states, segment.cache, segment.sequences, segment.tokens, inputs, table.table[index])
    hidden, outputs = torch.empty_like(inputs), torch.empty_like(inputs)
    if (status := step.forward(layers, described, (inputs, hidden, outputs))) == decode_abi.CACHE_FULL:
        for segment, table in zip(segments, tables, strict=True):
            for layer in table.attended.values():
                layer.reserve(segment.tokens)
        status = step.forward(layers, described, (inputs, hidden, outputs))
    native.check(status)
    for segment, table in zip(segments, tables, strict=True):
        for layer in table.attended.values() if segment.is_prefill else ():
            layer.forget()
    return hidden, outputs
