"""Mixes widths per layer to meet a size."""

from torch import nn

from hf_lowbit.planning.config import LowBitConfig
from hf_lowbit.planning.layers import Assignment


def allocate(model: nn.Module, config: LowBitConfig, assignment: Assignment, max_bytes: int) -> Assignment:
    """The assignment with widths changed so that the model takes at most `max_bytes`. It reads no weight."""
    raise NotImplementedError("max_size")
