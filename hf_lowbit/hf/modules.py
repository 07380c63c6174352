"""Packs and unpacks the modules of a whole model, and keeps its own methods truthful."""

import functools
from typing import Any

import torch
from torch import nn

from hf_lowbit.backends import RunOptions
from hf_lowbit.methods import quantize_weight
from hf_lowbit.nn import PackedModule, install, is_conv1d, stored_tensors, tie
from hf_lowbit.packing import PackedWeight
from hf_lowbit.planning.footprint import loaded_dtype
from hf_lowbit.planning.layers import Target
from hf_lowbit.planning.weights import Weight, find_weights, tie_groups
from hf_lowbit.scheme import Scheme

DTYPE_MARKER = "lowbit_dtype_marker"


def weight_named(model: nn.Module, name: str) -> Weight:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    float_class = getattr(module, "float_class", type(module))
    is_stack = attribute != "weight" or not isinstance(module, nn.Linear | nn.Embedding)
    return Weight(
        name, module, attribute, is_conv1d(float_class) or (is_stack and getattr(module, "is_transposed", False))
    )


def pack_tensor(weight: Weight, tensor: torch.Tensor, scheme: Scheme) -> PackedWeight:
    """Packs the float values of a weight, given as its module keeps them. An error names the layer."""
    try:
        return quantize_weight(tensor.mT if weight.transposed else tensor, scheme)
    except ValueError as error:
        raise ValueError(f"cannot quantize {weight.name}: {error}") from None


def install_target(model: nn.Module, target: Target, packed: PackedWeight, run_options: RunOptions) -> None:
    """Gives the packed weight to the first of the target's layers, and ties the others to it."""
    first, *others = (weight_named(model, name) for name in target.names)
    dtype = loaded_dtype(model, first.name, first.tensor)
    source = install(first.module, first.attribute, packed, dtype, first.transposed, run_options)
    for other in others:
        tie(other.module, source)


def packed_schemes(model: nn.Module) -> dict[str, Scheme]:
    """The scheme of each distinct packed weight, by the name that a checkpoint stores it under."""
    weights = find_weights(model)
    firsts = (weights.get(names[0]) for names in tie_groups(model, weights, declared=False))
    return {w.name: w.module.slots[w.attribute].scheme for w in firsts if w is not None and w.is_packed}  # type: ignore[index, union-attr]


def unpack_all(model: nn.Module, dtype: torch.dtype | None) -> None:
    packed = [module for module in model.modules() if isinstance(module, PackedModule)]
    if any(parameter.is_meta for module in packed for parameter in module.parameters()):
        raise ValueError("cannot dequantize a model whose layers are offloaded; load it without offloading")
    for module in packed:
        # Unpacking one module also unpacks those tied to it.
        for name in list(getattr(module, "slots", ())):
            module.unpack(name, dtype)
    model._parameters.pop(DTYPE_MARKER, None)
    vars(model).pop("num_parameters", None)


def count_parameters(model: nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """`num_parameters` of the float model, where the stock method would count packed bytes."""
    counts: dict[int, int] = {}
    for module in model.modules():
        counts |= {id(p): p.numel() for p in module.parameters(recurse=False) if p.requires_grad or not only_trainable}
    for module in model.modules():
        if isinstance(module, PackedModule) and not only_trainable:
            for name in module.slots:
                counts |= dict.fromkeys(map(id, stored_tensors(name, module.packed(name)).values()), 0)
                holder = (module.tied or [module])[0]
                counts[id(holder.packed(name).data)] = module.slots[name].scheme.parameters
    if exclude_embeddings:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                holder = (module.tied or [module])[0] if isinstance(module, PackedModule) else None  # type: ignore[assignment]
                counts.pop(id(module.weight if holder is None else holder.packed().data), None)
    return sum(counts.values())


def keep_methods_truthful(model: Any) -> None:
    """Set on the instance, so that the model's class stays as Transformers made it."""
    model.num_parameters = functools.partial(count_parameters, model)
    # Names are stored as the model has them: Transformers' conversions would split or permute packed bytes.
    model._weight_conversions = []
    if not any(parameter.is_floating_point() for parameter in model.parameters()):
        # `model.dtype` is that of the first float parameter, and a model without learned norms has none left.
        module = next(module for module in model.modules() if isinstance(module, PackedModule))
        marker = torch.empty(0, dtype=next(iter(module.slots.values())).dtype, device=model.device)
        model.register_parameter(DTYPE_MARKER, nn.Parameter(marker, requires_grad=False))
