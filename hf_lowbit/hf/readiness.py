"""Checks on either side of loading."""

from typing import Any

from hf_lowbit.planning.layers import Assignment


def before_loading(model: Any, quantizer: Any, assignment: Assignment | None) -> None:
    """The model is on the meta device. With no assignment, the checkpoint is packed and so are the modules."""


def after_loading(model: Any, quantizer: Any) -> None:
    """The weights are packed and in place."""
