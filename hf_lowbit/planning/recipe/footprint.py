"""The exact bytes of a model once an assignment is carried out."""

import itertools
from collections.abc import Iterator

import torch
from torch import nn

from hf_lowbit import compat
from hf_lowbit.formats.descriptor import descriptor_of
from hf_lowbit.methods.packing import loaded_dtype
from hf_lowbit.methods.targets import Assignment


def _distinct_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and buffers, with those that are tied, or will be once loaded, given once."""
    named = dict(
        itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    )
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    seen = {id(named[name]) for name, source in ties.items() if _will_be_tied(named.get(name), named.get(source))}
    for name, tensor in sorted(named.items(), key=lambda item: item[0] in ties):
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def _will_be_tied(tensor: torch.Tensor | None, source: torch.Tensor | None) -> bool:
    return tensor is not None and source is not None and tensor.is_meta and tensor is not source


def parameter_count(model: nn.Module) -> int:
    """Of a float model."""
    return sum(tensor.numel() for _, tensor in _distinct_tensors(model) if isinstance(tensor, nn.Parameter))


def float_tensor_bytes(model: nn.Module, assignment: Assignment) -> dict[str, int]:
    packed = {name for target in assignment.targets.values() for name in target.names}
    return {
        name: tensor.numel() * loaded_dtype(model, name, tensor).itemsize
        for name, tensor in _distinct_tensors(model)
        if name not in packed
    }


def tensor_bytes(model: nn.Module, assignment: Assignment) -> dict[str, int]:
    """Bytes by name of every parameter and buffer, packed or not, tied ones counted once."""
    packed = {name: target.scheme.nbytes for name, target in assignment.targets.items()}
    return float_tensor_bytes(model, assignment) | packed


def weight_bytes(model: nn.Module, assignment: Assignment) -> int:
    return sum(tensor_bytes(model, assignment).values())


def checkpoint_bytes(model: nn.Module, assignment: Assignment) -> int:
    """Of the tensors in the saved files. Their headers add about 100 bytes a tensor."""
    saved = model.state_dict().keys() - compat.keys_ignored_on_save(model)
    tensors = sum(size for name, size in tensor_bytes(model, assignment).items() if name in saved)
    return tensors + sum(4 * len(descriptor_of(target.scheme)) for target in assignment.targets.values())
