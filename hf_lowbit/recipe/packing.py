"""Carries out an assignment, one weight at a time."""

import torch
from torch import nn

from hf_lowbit.backends import RunOptions
from hf_lowbit.formats import PackedWeight, Scheme
from hf_lowbit.methods import quantize_weight
from hf_lowbit.nn import install, tie
from hf_lowbit.recipe.assignment import Target
from hf_lowbit.recipe.footprint import loaded_dtype
from hf_lowbit.recipe.weights import LayerWeight, is_transposed


def weight_named(model: nn.Module, name: str) -> LayerWeight:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    return LayerWeight(name, module, attribute, is_transposed(module))


def pack_tensor(weight: LayerWeight, tensor: torch.Tensor, scheme: Scheme) -> PackedWeight:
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
