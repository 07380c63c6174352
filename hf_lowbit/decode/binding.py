"""Describes a Llama-style decoder layer to the core, and notices when the binding no longer holds."""

import operator
import sys
from typing import Any

import torch
from torch import nn

from hf_lowbit import compat, native
from hf_lowbit.decode.attention import takes_head_size
from hf_lowbit.native import abi, decode_abi
from hf_lowbit.nn.classes import packed_class

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
"""Whose layers compute exactly what the core does. Others with the same parts differ in ways that only their code
shows, such as clipping or scaling by position, so they are named here and not recognised by shape."""

LIBRARIES = ("transformers", "torch", "kernels", "hf_lowbit")
"""Where `kernels` is installed, Transformers has it wrap some of its functions."""
WATCHED = ("variance_epsilon", "scaling", "head_dim", "run_options")

_forward = operator.attrgetter("forward")


def is_stock(module: Any, part: str) -> bool:
    """Whether the module is, for example, a `LlamaMLP` as Transformers wrote it."""
    family = type(module).__name__.removesuffix(part)
    return (
        family in FAMILIES
        and type(module).__module__ == f"transformers.models.{family.lower()}.modeling_{family.lower()}"
    )


def _is_from_a_library(function: Any) -> bool:
    """False for a user's patch, even one that hides behind `wraps`."""
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if home.partition(".")[0] not in LIBRARIES:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


class LayerBinding:
    """The layer as it was when this was made. `layer` is `None` if the core could not run it then.

    The checks run for every layer and token with cold caches, so each is one pass in C over a flat list.
    """

    def __init__(self, layer: Any) -> None:
        self._classes = [*{layer.stock_class, *(type(module) for module in layer.modules())}]
        self._forwards = [*map(_forward, self._classes)]
        code = vars(sys.modules[layer.stock_class.__module__])
        is_patched = not all(map(_is_from_a_library, [*self._forwards, code["apply_rotary_pos_emb"]]))
        self.layer = None if is_patched else _describe(layer)
        modules = [module for module in layer.modules() if module is not layer]
        parts = [*map(vars, modules)]
        self._hooks = [table for module in modules for table in compat.forward_hook_tables(module)]
        # A part gains an attribute when it is given a `forward` of its own, and loses some when it turns float.
        self._sized = parts
        self._sizes = [*map(len, parts)]
        places = [(part, name) for part in parts for name in WATCHED if name in part]
        places += [(code, "apply_rotary_pos_emb"), *((part, "_parameters") for part in parts if part["_parameters"])]
        for held in (layer._modules, *(part[kind] for part in parts for kind in ("_modules", "_parameters"))):
            places += [(held, name) for name in held]
        self._holders, self._names = zip(*places, strict=True)
        self._values = [holder[name] for holder, name in places]
        self._tensors = [*layer.parameters()] if self.layer is not None else []
        # While these aliases live, no other tensor can take a described address.
        self._memory = [tensor.detach() for tensor in self._tensors]
        self._addresses = [*map(torch.Tensor.data_ptr, self._tensors)]

    def is_current(self) -> bool:
        return (
            all(map(operator.is_, map(dict.get, self._holders, self._names), self._values))
            and [*map(_forward, self._classes)] == self._forwards
            and [*map(len, self._sized)] == self._sizes
            and [*map(torch.Tensor.data_ptr, self._tensors)] == self._addresses
        )

    def is_hooked(self) -> bool:
        return any(self._hooks)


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


def _describe(layer: Any) -> decode_abi.DecoderLayer | None:
    attention, mlp = layer.self_attn, layer.mlp
    if any("forward" in vars(module) for module in layer.modules() if module is not layer):
        return None
    if not (
        is_stock(attention, "Attention")
        and is_stock(mlp, "MLP")
        and type(mlp.act_fn) in (nn.SiLU, compat.SiLUActivation)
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
        abi.Linear(native.describe(m.packed()), native.floats(m.bias), m.run_options.int8_activations) for m in linears
    ]
    heads = (linear.weight.out_features // attention.head_dim for linear in described[:2])
    gains = [decode_abi.Norm(native.floats(norm.weight), norm.variance_epsilon) for norm in norms]
    gains += [decode_abi.Norm()] * (4 - len(gains))
    return decode_abi.DecoderLayer(*described, *gains, *heads, attention.head_dim, attention.scaling)
