"""Sizes from a Transformers config."""

from typing import Any

from torch import nn


def layer_values(config: Any, field: str) -> list[int]:
    """The whole numbers that a config has for a field, which some set layer by layer."""
    try:
        values = [getattr(config, field, None)]
    except Exception:  # Transformers refuses to give one value for them all
        values = [getattr(layer, field, None) for layer in config.per_layer_config]
    return [value for value in values if type(value) is int]


def text_field(model: nn.Module, *names: str) -> int:
    """The first of these fields that the text config has, or 0."""
    config = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else None  # type: ignore[union-attr]
    return next((max(values) for name in names if (values := layer_values(text, name))), 0)
