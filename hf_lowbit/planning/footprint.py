"""The exact bytes of a model once an assignment is carried out."""

import itertools
import re

import torch
from torch import nn

from hf_lowbit.planning.layers import Assignment


def loaded_dtype(model: nn.Module, name: str, tensor: torch.Tensor) -> torch.dtype:
    """The dtype that a parameter of a model on the meta device will have: some models keep a few in float32."""
    if tensor.is_meta and tensor.is_floating_point() and hasattr(model, "_get_dtype_plan"):
        for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():  # type: ignore[operator, union-attr]
            if re.search(pattern.replace("*", ".*"), name):
                return dtype
    return tensor.dtype


def float_bytes(model: nn.Module, assignment: Assignment) -> int:
    """Bytes of the parameters and buffers that the assignment leaves as they are, tied ones counted once."""
    packed = {name for target in assignment.targets.values() for name in target.names}
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    return sum(
        tensor.numel() * loaded_dtype(model, name, tensor).itemsize
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers())
        if name not in packed and not (tensor.is_meta and name in ties)
    )


def weight_bytes(model: nn.Module, assignment: Assignment) -> int:
    return float_bytes(model, assignment) + sum(target.scheme.nbytes for target in assignment.targets.values())
