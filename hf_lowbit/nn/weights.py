"""Finds the weights of a model that could be packed, and which of them are tied."""

from typing import NamedTuple

import torch
from torch import nn

from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.nn import PackedModule, is_conv1d
from hf_lowbit.nn.slots import DATA_SUFFIX


class LayerWeight(NamedTuple):
    """A weight of a linear layer, an embedding or fused experts, whether it is float or packed."""

    name: str
    module: nn.Module
    attribute: str
    transposed: bool

    @property
    def tensor(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    @property
    def shape(self) -> tuple[int, ...]:
        """`[out, in]` or `[experts, out, in]`, however the module keeps it."""
        *stack, rows, columns = self.tensor.shape
        return (*stack, columns, rows) if self.transposed else (*stack, rows, columns)

    @property
    def is_packed(self) -> bool:
        return isinstance(self.module, PackedModule) and self.attribute in self.module.slots

    @property
    def packed(self) -> PackedWeight:
        assert isinstance(self.module, PackedModule)
        return self.module.packed(self.attribute)


def is_transposed(module: nn.Module) -> bool:
    """Whether the float module keeps its weights as `[..., in, out]`."""
    if isinstance(module, nn.Linear | nn.Embedding):
        return False
    if is_conv1d(getattr(module, "float_class", type(module))) or getattr(module, "is_transposed", False):
        return True
    if hasattr(module, "is_transposed") or not (hasattr(module, "gate_up_proj") and hasattr(module, "down_proj")):
        return False
    # Experts that do not say: the gate and the up projection together give twice the down projection's inputs.
    gate_up, down = (getattr(getattr(module, name), "shape", (0, 0)) for name in ("gate_up_proj", "down_proj"))
    return bool((gate_up[-1], gate_up[-2]) == (2 * down[-2], down[-1]))


def _attributes(module: nn.Module) -> list[str]:
    if isinstance(module, PackedModule):
        float_class, held = module.float_class, [*module.slots]
    else:
        float_class, held = type(module), []
    floats = {name: p for name, p in module._parameters.items() if p is not None and p.numel()}
    if issubclass(float_class, nn.Linear | nn.Embedding) or is_conv1d(float_class):
        return ["weight"] if held or ("weight" in floats and floats["weight"].ndim == 2) else []
    if "Expert" in float_class.__name__:
        return held + [name for name, tensor in floats.items() if tensor.ndim == 3 and tensor.is_floating_point()]
    return []


def find_weights(model: nn.Module) -> dict[str, LayerWeight]:
    """By parameter name. A module that the model holds twice appears under both names."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute in _attributes(module):
            name = f"{path}.{attribute}" if path else attribute
            found[name] = LayerWeight(name, module, attribute, is_transposed(module))
    return found


def tie_groups(model: nn.Module, weights: dict[str, LayerWeight], *, declared: bool) -> list[list[str]]:
    """The names that stand for each distinct weight, the one that a checkpoint stores first.

    `declared` adds the ties that a Transformers model has yet to make, as before loading. A group can name
    parameters that are not among `weights`.
    """
    ties: dict[str, str] = getattr(model, "all_tied_weights_keys", None) or {}
    identity = {name: id(parameter) for name, parameter in model.named_parameters(remove_duplicate=False)}
    for name, weight in weights.items():
        if isinstance(weight.module, PackedModule) and weight.is_packed:
            identity[name] = id(weight.module.holder.packed(weight.attribute).data)
            identity.pop(name + DATA_SUFFIX, None)
    if declared:
        for target, source in ties.items():
            if target in identity and source in identity:
                old, new = identity[target], identity[source]
                identity = {name: new if key == old else key for name, key in identity.items()}
    groups: dict[int, list[str]] = {identity[name]: [] for name in weights}
    for name, key in identity.items():
        if key in groups:
            groups[key].append(name)
    return [sorted(names, key=lambda name: name in ties) for names in groups.values()]
