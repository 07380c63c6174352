"""Runs a whole decoder layer in one native call while a model generates.

A token otherwise costs some sixty torch operations a layer, which on a small model take longer than the products.
Only a call that brings its own cache is fused. A plain forward pass therefore gives the same logits, to the bit,
with or without hooks, adapters or offloading.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer

from hf_lowbit import compat, native
from hf_lowbit.decode.attention import IMPLEMENTATION, is_neutral, takes_mask
from hf_lowbit.decode.binding import LayerBinding, is_stock
from hf_lowbit.decode.cache import buffer_for
from hf_lowbit.native import decode_abi
from hf_lowbit.nn.packed import change_class
from hf_lowbit.pickles import pickled_by_name

_callers_caches: "weakref.WeakSet[DynamicCache]" = weakref.WeakSet()
# Kept apart from the layers, since a copy of a layer must not inherit its addresses.
_bindings: "weakref.WeakKeyDictionary[nn.Module, LayerBinding]" = weakref.WeakKeyDictionary()


@pickled_by_name
def _note_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if type(cache) is DynamicCache:
            _callers_caches.add(cache)


class FusedLayer(nn.Module):
    """Mixed into a decoder layer's class, whose `forward` runs whenever the core cannot do exactly the same."""

    stock_class: type[nn.Module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if compat.is_plain_inference() and len(args) == 1 and (outputs := self._fused(*args, **kwargs)) is not None:
            return outputs
        return super().forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class is made at run time, so pickle cannot find it by name.
        return _blank_layer, (self.stock_class,), self.__getstate__()

    def _described(self) -> decode_abi.DecoderLayer | None:
        binding = _bindings.get(self)
        if binding is None or not binding.is_current():
            binding = _bindings[self] = LayerBinding(self)
        return None if compat.may_have_global_hooks() or self.training or binding.is_hooked() else binding.layer

    def _fused(
        self,
        inputs: Any,
        /,
        attention_mask: Any = None,
        position_embeddings: Any = None,
        cache: Any = None,
        **others: Any,
    ) -> Tensor | None:
        if not (type(inputs) is Tensor and inputs.is_cpu and inputs.ndim == 3 and inputs.dtype in native.DTYPES):
            _bindings.pop(self, None)  # or it would keep the CPU memory of a model that has moved
            return None
        if cache is None:
            cache = others.pop("past_key_values", None)  # its name before Transformers 5.27
        if (
            type(cache) is not DynamicCache
            or cache not in _callers_caches
            or cache.offloading
            or not is_neutral(others)
        ):
            return None
        if position_embeddings is None or native.load_error() or (layer := self._described()) is None:
            return None
        attention: Any = self._modules["self_attn"]
        if compat.attention_implementation(attention.config) != IMPLEMENTATION or not attention.is_causal:
            return None
        while cache.layer_class_to_replicate is DynamicLayer and len(cache.layers) <= attention.layer_idx:
            cache.layers.append(DynamicLayer())
        if type(cached := cache.layers[attention.layer_idx]) is not DynamicLayer:
            return None
        cos, sin = position_embeddings
        return _step(layer, inputs.contiguous(), cos, sin, attention_mask, cached)


@functools.cache
def _fused_class(stock: type[nn.Module]) -> type[nn.Module]:
    # The name stays, since device maps and sharding policies go by it.
    return type(stock.__name__, (FusedLayer, stock), {"stock_class": stock, "__module__": __name__})


@pickled_by_name
def _blank_layer(stock: type) -> nn.Module:
    return object.__new__(_fused_class(stock))


def _step(
    layer: decode_abi.DecoderLayer, inputs: Tensor, cos: Tensor, sin: Tensor, mask: Any, cached: Any
) -> Tensor | None:
    (batch, tokens, width), dtype, past, size = inputs.shape, inputs.dtype, cached.get_seq_length(), layer.head_size
    if not (
        batch * tokens
        and cos.shape == sin.shape
        and cos.shape in ((batch, tokens, size), (1, tokens, size))
        and cos.dtype == sin.dtype == dtype
        and takes_mask(mask, batch, tokens, past + tokens)
        and (mask is not None or tokens == 1 or not past)
    ):
        return None
    if (buffer := buffer_for(cached, (batch, layer.key_heads, past, size), tokens, dtype)) is None:
        return None
    cos, sin, outputs = cos.contiguous(), sin.contiguous(), torch.empty_like(inputs)
    mask = None if mask is None else mask.contiguous()
    step = decode_abi.DecoderStep(
        *(native.DTYPES[dtype], batch, tokens, width, past, buffer.shape[2]),
        *map(native.address, (inputs, outputs, cos, sin)),
        tokens * size * (cos.shape[0] > 1),
        *(buffer.keys.data_ptr(), buffer.values.data_ptr()),
        *((None, 0) if mask is None else (mask.data_ptr(), tokens * (past + tokens) * (mask.shape[0] > 1))),
    )
    native.check(native.core().lowbit_decode(layer, step))
    buffer.show(cached, past + tokens)
    return outputs


def attach(model: nn.Module) -> None:
    for owner in model.modules():
        layers = owner._modules.get("layers")
        found = (
            [layer for layer in layers if is_stock(layer, "DecoderLayer")] if isinstance(layers, nn.ModuleList) else []
        )
        for layer in found:
            if "forward" not in vars(layer):  # as it is under offloading
                stock: type = type(layer)
                layer.__class__ = _fused_class(stock)
        if found and _note_cache not in compat.forward_pre_hooks(owner).values():
            owner.register_forward_pre_hook(_note_cache, with_kwargs=True)


def release_weights(model: nn.Module) -> None:
    """A layer that has generated holds on to its weights until it next does, even if they are replaced."""
    for module in model.modules():
        _bindings.pop(module, None)


def detach(model: nn.Module) -> None:
    release_weights(model)
    for module in model.modules():
        if isinstance(module, FusedLayer):
            change_class(module, module.stock_class)
        compat.remove_forward_pre_hooks(module, lambda hook: hook is _note_cache)
