"""Runs a whole decoder layer in one native call while a model generates.

A token otherwise costs some sixty torch operations a layer, which on a small model take longer than the matmuls.
Only a call that brings its own cache is fused. A plain forward pass therefore gives the same logits, to the bit,
with or without hooks, adapters or offloading.
"""

import functools
import inspect
import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache

from hf_lowbit import compat
from hf_lowbit.backends import native
from hf_lowbit.engine import chunked_prefill, step
from hf_lowbit.engine.attention import is_neutral
from hf_lowbit.engine.binding import Binding
from hf_lowbit.engine.families import recipe_for
from hf_lowbit.engine.generation import Generation
from hf_lowbit.engine.outliers import suits_int8_cache
from hf_lowbit.engine.program import Program
from hf_lowbit.engine.proof import find_mismatch
from hf_lowbit.nn.packed import change_class
from hf_lowbit.pickles import pickled_by_name

logger = logging.getLogger("hf_lowbit")

MOST_STEP_TOKENS = 17
"""A call with more tokens than a draft has brings a new prompt, so its programs are proved again."""


@pickled_by_name
def _note_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    if torch.compiler.is_compiling() or not hasattr(cache, "update"):
        return
    tokens = next((t for t in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if t is not None), None)
    if not (isinstance(tokens, Tensor) and tokens.is_cpu and tokens.ndim > 1):
        return
    generation = vars(cache).get("_lowbit_generation")
    if (
        not generation
        or tokens.shape[1] > MOST_STEP_TOKENS
        or (isinstance(cache, Cache) and not cache.get_seq_length())
    ):
        generation = vars(cache)["_lowbit_generation"] = Generation()
    generation.begin_pass(model)


@functools.cache
def _log_once(layer_class: str, reason: str, part: str = "") -> None:
    logger.warning(f"hf_lowbit runs {part}a {layer_class} unfused, which is slower: {reason}")


class FusedLayer(nn.Module):
    """Mixed into a decoder layer's class, whose `forward` runs whenever the core cannot do the same."""

    stock_class: type[nn.Module]
    argument_names: tuple[str, ...]
    kv_bits: int | str | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if compat.is_plain_inference():
            arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
            if type(outcome := self._fused(arguments)) is Tensor:
                return outcome
            if outcome is not None:
                _log_once(type(self).__name__, str(outcome))
        return super().forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class is made at run time, so pickle cannot find it by name.
        return _blank_layer, (self.stock_class,), self.__getstate__()

    def binding(self) -> Binding:
        binding = vars(self).setdefault("_lowbit_binding", None)
        if not binding or not binding.is_current(self):
            binding = vars(self)["_lowbit_binding"] = Binding(self)
        return binding

    def _cache_bits(self, binding: Binding, program: Program, call: step.Call) -> int | None:
        if not isinstance(self.kv_bits, str):
            return self.kv_bits
        if binding.suits_int8_cache is None:
            binding.suits_int8_cache = suits_int8_cache(self, program, call)
        return 8 if binding.suits_int8_cache else None

    def _fused(self, arguments: dict[str, Any]) -> Tensor | str | None:
        """The outputs; or why the layer steps aside; or `None` if this is no generation on a CPU."""
        take = arguments.pop
        inputs, cache = take("hidden_states", None), take("cache", None)
        cache = take("past_key_values", None) if cache is None else cache  # its name before Transformers 5.27
        generation = getattr(cache, "_lowbit_generation", None)
        if not generation or type(inputs) is not Tensor or not inputs.is_cpu or inputs.ndim != 3:
            return None
        batch, tokens, width = inputs.shape
        if inputs.dtype not in native.DTYPES or not batch * tokens:
            return "the core does not take its inputs"
        binding = generation.binding(self)
        if isinstance(found := binding.program(self, width), str):
            return found
        if compat.may_have_global_hooks() or (binding.is_captured and compat.captures_inside_layers()):
            return "a global hook is set, or outputs from inside it are asked for"
        program, key = found
        mask, angles = take("attention_mask", None), take("position_embeddings", None)
        side, shared_states = take("per_layer_input", None), take("shared_kv_states", None)
        if mask is not None or arguments.get("is_causal"):  # a mask overrules it
            take("is_causal", None)
        if isinstance(cache, EncoderDecoderCache) != bool(program.cross_attention):
            return (
                "it is called without an encoder" if program.cross_attention else "it is called as an encoder's decoder"
            )
        if program.cross_attention and take("encoder_hidden_states", None) is None:
            return "it is called without an encoder"
        if not is_neutral(arguments):
            return f"it is given {', '.join(name for name in arguments if not is_neutral({name: arguments[name]}))}"
        if angles is not None and (angles := generation.angles(angles, batch, tokens)) is None:
            return "the core does not take its position embeddings"
        if side is not None and not step.takes_rows(side, batch, tokens):
            return "the core does not take its per-layer inputs"
        attention = program.attention
        if attention and (mask is not None or attention.is_eager) and (mask := generation.visible(mask)) is None:
            return "its attention mask does more than hide keys"
        if attention and mask is not None and (mask.shape[2] != tokens or len(mask) not in (1, batch)):
            return "its attention mask does not have a row for each token"
        side = None if side is None else side.contiguous()
        call = step.Call(inputs.contiguous(), cache, mask, angles, side, shared_states, arguments)
        if cross_attention := program.cross_attention:
            if not cache.is_updated.get(cross_attention.layer_index):
                return None  # its own code caches the encoder's keys and values, in the first pass
            bits = self._cache_bits(binding, program, call)
            if not (encoded := step.describe_encoded(cross_attention, cache.cross_attention_cache, inputs, bits)):
                return "the encoder's keys and values are not in a plain dynamic cache"
            call = call._replace(cache=cache.self_attention_cache, encoded=encoded)
        if program.recurrent and not step.can_keep_states(program.recurrent, call):
            if isinstance(found := binding.program(self, width, keeps_states=False), str):
                return found
            program, key = found
        if key not in generation.mismatches:
            generation.mismatches[key] = find_mismatch(self, program, call)
            if program.delegates and not generation.mismatches[key]:
                _log_once(type(self).__name__, program.describe_delegates(self), "part of ")
        binding.mismatch = generation.mismatches[key]
        return binding.mismatch or step.run(program, call, self._cache_bits(binding, program, call))


@functools.cache
def _fused_class(stock: type[nn.Module]) -> type[nn.Module]:
    names = tuple(inspect.signature(stock.forward).parameters)[1:]
    # The name stays, since device maps and sharding policies go by it.
    return type(
        stock.__name__, (FusedLayer, stock), {"stock_class": stock, "argument_names": names, "__module__": __name__}
    )


@pickled_by_name
def _blank_layer(stock: type) -> nn.Module:
    return object.__new__(_fused_class(stock))


def fusable_layers(owner: nn.Module) -> list[nn.Module]:
    """The layers that this module itself calls."""
    stacks = (stack for stack in owner.children() if isinstance(stack, nn.ModuleList))
    return [layer for stack in stacks for layer in stack if isinstance(layer, FusedLayer) or recipe_for(type(layer))]


def attach(model: nn.Module, kv_bits: int | str | None) -> None:
    for owner in model.modules():
        layers = fusable_layers(owner)
        for layer in layers:
            if "forward" not in vars(layer) and not isinstance(layer, FusedLayer):  # as it is under offloading
                stock: type = type(layer)
                layer.__class__ = _fused_class(stock)
            if isinstance(layer, FusedLayer):
                layer.kv_bits = kv_bits
        if layers and _note_cache not in compat.forward_pre_hooks(owner).values():
            chunked_prefill.attach(owner)
            owner.register_forward_pre_hook(_note_cache, with_kwargs=True)


def release_weights(model: nn.Module) -> None:
    """Drops the layers' programs. They are written again when they are next needed."""
    for module in model.modules():
        vars(module).pop("_lowbit_binding", None)


def detach(model: nn.Module) -> None:
    release_weights(model)
    for module in model.modules():
        if isinstance(module, FusedLayer):
            vars(module).pop("kv_bits", None)
            change_class(module, module.stock_class)
        compat.remove_forward_pre_hooks(module, lambda hook: hook is _note_cache)
        chunked_prefill.detach(module)
