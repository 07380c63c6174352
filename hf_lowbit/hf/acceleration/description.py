"""Describes a Llama-style decoder layer to the core, and notices when the description no longer holds."""

import operator
from typing import Any

import torch
from torch import nn
from transformers.activations import SiLUActivation

from hf_lowbit import native
from hf_lowbit.hf.acceleration.attention import takes_head_size
from hf_lowbit.nn.classes import packed_class

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
"""Whose layers compute exactly what the core does. Others with the same parts differ in ways that only their code
shows, such as clipping or scaling by position, so they are named here and not recognised by shape."""

NUMBERS = ("variance_epsilon", "scaling", "head_dim")

_address, _dtype, _nbytes = torch.Tensor.data_ptr, operator.attrgetter("dtype"), operator.attrgetter("nbytes")


def is_stock(module: Any, part: str) -> bool:
    """Whether the module is, for example, a `LlamaMLP` as Transformers wrote it."""
    family = type(module).__name__.removesuffix(part)
    return (
        family in FAMILIES
        and type(module).__module__ == f"transformers.models.{family.lower()}.modeling_{family.lower()}"
    )


class Description:
    """The layer as it was when this was made. `layer` is `None` if the core could not run it then."""

    def __init__(self, layer: Any) -> None:
        self._parts = [module for module in layer.modules() if module is not layer]
        self._attributes = [vars(module) for module in self._parts]
        self._children = [module._modules for module in (layer, *self._parts) if module._modules]
        self._packed = [attributes for attributes in self._attributes if "slots" in attributes]
        self._numbers = [(a, name) for a in self._attributes for name in NUMBERS if name in a]
        self._state = self._current_state()
        self.layer = _describe(layer)

    def _current_state(self) -> list[Any]:
        """Everything that the description depends on, as plain values that are quick to compare."""
        tensors = [t for attributes in self._attributes for t in attributes["_parameters"].values() if t is not None]
        return [
            [*map(type, self._parts)],
            [[*children.values()] for children in self._children],
            [(a.get("run_options"), *a.get("slots", {}).values()) for a in self._packed],
            [attributes.get(name) for attributes, name in self._numbers],
            [*map(_address, tensors), *map(_dtype, tensors), *map(_nbytes, tensors)],
        ]

    def is_current(self) -> bool:
        return self._current_state() == self._state

    def is_observed(self) -> bool:
        """Whether any part has a hook or a `forward` of its own, which must then be called."""
        return any(a["_forward_hooks"] or a["_forward_pre_hooks"] or "forward" in a for a in self._attributes)


def _is_readable(module: nn.Module) -> bool:
    tensors = [tensor for tensor in module._parameters.values() if tensor is not None]
    return all(
        type(t) is nn.Parameter
        and t.is_cpu
        and t.is_contiguous()
        and (t.dtype in native.DTYPES or not t.is_floating_point())
        for t in tensors
    )


def _is_native_linear(module: Any) -> bool:
    return type(module) is packed_class(nn.Linear) and module.run_options.backend in ("auto", "cpu")


def _describe(layer: Any) -> native.DecoderLayer | None:
    attention, mlp = layer.self_attn, layer.mlp
    if not (
        is_stock(attention, "Attention") and is_stock(mlp, "MLP") and type(mlp.act_fn) in (nn.SiLU, SiLUActivation)
    ):
        return None
    linears = [getattr(attention, f"{name}_proj") for name in "qkvo"] + [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [attention.q_norm, attention.k_norm] if type(attention).__name__ == "Qwen3Attention" else []
    if not (
        all(map(_is_native_linear, linears))
        and all(is_stock(norm, "RMSNorm") for norm in norms)
        and all(map(_is_readable, linears + norms))
        and takes_head_size(attention.head_dim)
    ):
        return None
    described = [
        native.Linear(native.describe(m.packed()), native.floats(m.bias), m.run_options.int8_activations)
        for m in linears
    ]
    heads = (linear.weight.out_features // attention.head_dim for linear in described[:2])
    gains = [native.Norm(native.floats(norm.weight), norm.variance_epsilon) for norm in norms]
    gains += [native.Norm()] * (4 - len(gains))
    return native.DecoderLayer(*described, *gains, *heads, attention.head_dim, attention.scaling)
