"""Keeps packed bytes from being read under another scheme than their own."""

from typing import Any

from torch import nn

from hf_lowbit.formats.descriptor import descriptor_of, scheme_from_descriptor
from hf_lowbit.formats.scheme import WIDTHS, Scheme
from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.nn.slots import DATA_SUFFIX, TENSOR_SUFFIXES, SlotHolder, stored_tensors

SCHEMES = "lowbit_schemes"
"""In a state dict's metadata, which `torch.save` keeps."""


def descriptors(module: SlotHolder) -> dict[str, list[int]]:
    return {name: descriptor_of(slot.scheme) for name, slot in module.slots.items()}


def conflict(module: SlotHolder, name: str, given: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> str | None:
    """Why the given tensors of this weight are not of its scheme. Without metadata, their keys and shape must tell."""
    key, scheme = prefix + name, module.slots[name].scheme
    if key + DATA_SUFFIX not in given:
        return None
    found = {name + suffix for suffix in TENSOR_SUFFIXES if key + suffix in given}
    if (descriptor := metadata.get(SCHEMES, {}).get(name)) is not None:
        theirs = scheme_from_descriptor(descriptor)
        return None if theirs == scheme else f"{key} was packed as {theirs}, and this layer as {scheme}"
    if found != stored_tensors(name, module.packed(name)).keys() or given[key + DATA_SUFFIX].shape != scheme.data_shape:
        return f"size mismatch for {key}: the tensors {sorted(found)} are not those of this layer's {scheme}"
    return None


def other_packing(
    module: SlotHolder, name: str, given: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> PackedWeight | None:
    """A copy of the given weight, if that is whole and has this one's shape in another scheme."""
    own, data = module.packed(name), given.get(prefix + name + DATA_SUFFIX)
    if data is None or module.is_offloaded or module.is_sharded:
        return None
    if (descriptor := metadata.get(SCHEMES, {}).get(name)) is not None:
        scheme = scheme_from_descriptor(descriptor)
    else:  # a uniform layer can be told by its size
        schemes = (own.scheme, *(Scheme.for_shape(own.scheme.shape, bits) for bits in WIDTHS))
        scheme = next((one for one in schemes if one.data_shape == data.shape), own.scheme)
    if scheme == own.scheme or scheme.shape != own.scheme.shape:
        return None
    weight = PackedWeight.empty(scheme, own.data.device)
    for key, tensor in stored_tensors(prefix + name, weight).items():
        if key not in given or given[key].shape != tensor.shape:
            return None
        tensor.copy_(given[key])
    return weight


def is_adapters_copy(module: SlotHolder, prefix: str, metadata: dict[str, Any]) -> bool:
    """Whether the given tensors are an adapted embedding's or head's, without the scheme that a state dict names."""
    is_embedding_or_head = isinstance(module, nn.Embedding) or not any(map(str.isdigit, prefix.split(".")))
    return prefix.endswith(".base_layer.") and is_embedding_or_head and SCHEMES not in metadata
