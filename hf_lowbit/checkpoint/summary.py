"""`summary`: what happened to each layer, and why."""

import collections
import dataclasses
import itertools
import math
import re
from typing import Any

from torch import nn

from hf_lowbit.config import LowBitConfig
from hf_lowbit.engine.fused.report import BlockSummary, summarize_blocks
from hf_lowbit.formats.scheme import CODES
from hf_lowbit.nn import PackedModule
from hf_lowbit.nn.devices import backend_of
from hf_lowbit.nn.modules import count_parameters
from hf_lowbit.nn.weights import LayerWeight, find_weights, tie_groups
from hf_lowbit.pickles import PickledByName
from hf_lowbit.planning.recipe.assignment import assign
from hf_lowbit.text.sizes import format_size
from hf_lowbit.text.tables import table


@dataclasses.dataclass(frozen=True)
class LayerSummary(PickledByName):
    name: str
    shape: tuple[int, ...]
    bits: int | None
    """`None` for a layer in float."""
    group_size: int | None
    bytes: int
    backend: str | None
    reason: str
    """Why this back end, or why the layer is in float."""
    tied: tuple[str, ...]
    dispatch: str | None = None
    """On a GPU, which kernel takes how many rows."""
    code: str | None = None
    """A name in `CODES`, such as `"grid"`; `None` for a layer in float."""


@dataclasses.dataclass(frozen=True, repr=False)
class Summary(PickledByName):
    """Prints as a table in which the same layer of every block shares a line."""

    layers: tuple[LayerSummary, ...]
    parameters: int
    bytes: int
    blocks: tuple[BlockSummary, ...] = ()
    """The decoder layers of a model that generates on a CPU."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        alike: dict[tuple[Any, ...], list[LayerSummary]] = {}
        for layer in self.layers:
            pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", layer.name)
            reason = f"{layer.reason}; {layer.dispatch}" if layer.dispatch else layer.reason
            bits = f"{layer.bits} {layer.code}" if layer.code and not CODES[layer.code].is_uniform else layer.bits
            alike.setdefault((pattern, bits, layer.group_size, layer.backend, reason), []).append(layer)
        rows = [("layer", "count", "bits", "group", "size", "back end", "why")]
        for (pattern, bits, group_size, backend, reason), layers in alike.items():
            name = " = ".join((layers[0].name, *layers[0].tied)) if len(layers) == 1 else pattern
            size = format_size(sum(layer.bytes for layer in layers))
            rows.append(
                (name, str(len(layers)), str(bits or "float"), str(group_size or ""), size, backend or "", reason)
            )
        totals = f"{self.parameters:,} parameters in {format_size(self.bytes)}"
        return "\n".join([table(rows), *self._fusion(), totals])

    def _fusion(self) -> list[str]:
        if not self.blocks:
            return []
        counts = collections.Counter((block.fused, block.reason) for block in self.blocks if block.reason)
        lines = [f"  {count} {'in part' if fused else 'not'}: {reason}" for (fused, reason), count in counts.items()]
        return [
            f"{sum(block.fused for block in self.blocks)} of {len(self.blocks)} blocks are fused in generation",
            *lines,
        ]


def _layer_name(name: str) -> str:
    return name.removesuffix(".weight")


def _describe(weight: LayerWeight, others: list[str], remark: str | None, requested: str) -> LayerSummary:
    name, tied, module = _layer_name(weight.name), tuple(map(_layer_name, others)), weight.module
    if not (isinstance(module, PackedModule) and weight.is_packed):
        reason = remark or "new, written to, or not packed in the checkpoint"
        return LayerSummary(name, weight.shape, None, None, weight.tensor.nbytes, None, reason, tied)
    scheme, data, *_ = module.packed(weight.attribute)
    backend, reason, dispatch = backend_of(module, weight.attribute, requested)
    size = scheme.nbytes + (data.nbytes - math.prod(scheme.data_shape) if module.is_repacked else 0)
    reason = f"{reason}; {remark}" if remark else reason
    return LayerSummary(
        name, weight.shape, scheme.bits, scheme.group_size, size, backend, reason, tied, dispatch, scheme.code
    )


def summary(model: nn.Module) -> Summary:
    """Each layer's bits, bytes and back end, why any stayed in float, and which blocks are fused."""
    quantizer = getattr(model, "hf_quantizer", None)
    config = getattr(quantizer, "quantization_config", None)
    config = config if isinstance(config, LowBitConfig) else LowBitConfig()
    remarks = assign(model, config, 4, loaded=True, warn=False).kept_in_float | getattr(quantizer, "notes", {})
    weights, layers = find_weights(model), []
    for names in tie_groups(model, weights, declared=False):
        first, *others = (name for name in names if name in weights)
        layers.append(_describe(weights[first], others, remarks.get(first), config.backend))
    total = sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
    return Summary(tuple(layers), count_parameters(model), total, summarize_blocks(model))
