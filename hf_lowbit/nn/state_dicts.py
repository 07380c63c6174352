"""Keeps packed bytes from being read under another scheme than their own."""

from typing import Any

from torch import nn

from hf_lowbit.formats.descriptor import descriptor_of, scheme_from_descriptor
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


def save_for_adapter(module: SlotHolder, destination: dict[str, Any], prefix: str) -> None:
    """PEFT copies the embedding and the head into an adapter, which has to load over any base."""
    is_adapted = prefix.endswith(".base_layer.")
    may_be_copied = isinstance(module, nn.Embedding) or not any(map(str.isdigit, prefix.split(".")))
    if "weight" in module.slots and (is_adapted or may_be_copied):
        for key in stored_tensors("weight", module.packed()):
            del destination[prefix + key]
        # Training leaves an adapted layer as the base has it. Any other is copied since the base's may differ.
        if not is_adapted:
            destination[prefix + "weight"] = module.weight.data
