"""Says which decoder layers are fused, and why the others are not."""

import dataclasses
from typing import Any

from torch import nn

from hf_lowbit.compat import GradientCheckpointingLayer
from hf_lowbit.decode.decoder import FusedLayer
from hf_lowbit.decode.families import recipe_for
from hf_lowbit.pickles import PickledByName


@dataclasses.dataclass(frozen=True)
class BlockSummary(PickledByName):
    name: str
    fused: bool
    reason: str | None
    """Why it is not fused, or which of its parts run their own code."""


def _state(layer: Any, width: int) -> tuple[bool, str | None]:
    if not isinstance(layer, FusedLayer):
        if recipe_for(type(layer)) is None:
            return False, f"there is no recipe for {type(layer).__name__}"
        return False, "it is offloaded, or does not run on the CPU core"
    binding = layer.binding()
    if isinstance(found := binding.program(layer, width), str):
        return False, found
    if binding.disproof:
        return False, binding.disproof
    names = {module: name for name, module in layer.named_modules()}
    parts = [f"{names[step.module()]} runs its own code: {step.reason}" for _, step in found[0].delegates]
    return True, "; ".join(parts) or None


def summarize_blocks(model: Any) -> tuple[BlockSummary, ...]:
    if not (hasattr(model, "generate") and any(parameter.is_cpu for parameter in model.parameters())):
        return ()
    decoder: nn.Module = model.get_decoder() if hasattr(model, "get_decoder") else model
    blocks = {module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)}
    width = getattr(getattr(decoder, "config", None), "hidden_size", 0)
    return tuple(BlockSummary(name, *_state(one, width)) for name, one in model.named_modules() if one in blocks)
