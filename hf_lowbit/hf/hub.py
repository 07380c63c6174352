"""Publishing a packed model."""

from typing import Any

from hf_lowbit.planning.config import LowBitConfig


def attach_publishing(model: Any, config: LowBitConfig, *, newly_packed: bool) -> None:
    """Called once a model is packed or loaded. `config.record` is the one that will be saved."""


def detach_publishing(model: Any) -> None:
    """Called when the model is dequantized."""
