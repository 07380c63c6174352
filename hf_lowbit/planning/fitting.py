"""Settles the widths before any weight is read."""

from typing import Any

from torch import nn

from hf_lowbit.planning.allocation import allocate
from hf_lowbit.planning.config import LowBitConfig
from hf_lowbit.planning.layers import Assignment, assign
from hf_lowbit.planning.sizes import parse_size


def fit(model: nn.Module, config: LowBitConfig, device_map: Any, *, loaded: bool = False) -> Assignment:
    """The assignment that `from_pretrained` and `quantize` carry out."""
    if not isinstance(config.bits, int):
        raise NotImplementedError("bits='auto'")
    assignment = assign(model, config, config.bits, loaded=loaded)
    if config.max_size is not None:
        return allocate(model, config, assignment, parse_size(config.max_size, "max_size"))
    return assignment
