"""Measures how far each layer's rounding error moves a model's output."""

import contextlib
import functools
import statistics
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from hf_lowbit import compat
from hf_lowbit.formats.weight import coded_values, column_factors
from hf_lowbit.methods.calibration.batches import Batch, spread
from hf_lowbit.methods.calibration.heap import release_freed_memory
from hf_lowbit.methods.calibration.layers import Layers
from hf_lowbit.methods.packing import weight_named
from hf_lowbit.methods.statistics import LARGEST_ROW_POWER

SEED = 0
PROBES = 16
PROBE_TOKENS = 128
"""Sensitivity is measured on `PROBES` sequences of this length."""


def _probes(batches: list[Batch]) -> list[Batch]:
    """Small batches, since a backward pass keeps the activations of every layer."""
    probes = []
    for batch in batches:
        tokens = batch.kwargs.get("input_ids")
        if tokens is not None and all(getattr(value, "shape", None) == tokens.shape for value in batch.kwargs.values()):
            cuts = [(slice(row, row + 1), slice(PROBE_TOKENS)) for row in range(len(tokens))]
            probes += [Batch((), {key: value[cut].clone() for key, value in batch.kwargs.items()}) for cut in cuts]
        else:
            probes.append(batch)
    return spread(probes, PROBES)


def _random_loss(outputs: Any, generator: torch.Generator) -> torch.Tensor:
    """A loss whose squared gradient is, on average, the curvature of the KL divergence or of the squared error."""
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
    tensors = (leaf for leaf in compat.tree_leaves(outputs) if isinstance(leaf, torch.Tensor) and leaf.requires_grad)
    values = (next(tensors) if logits is None else logits).float()
    noise = torch.randn(values.shape, generator=generator, dtype=torch.float32, device="cpu").to(values.device)
    if logits is None or values.shape[-1] == 1:
        return (values * noise).sum()
    probabilities = values.detach().softmax(-1)
    noise *= probabilities.sqrt()
    return (values * (noise - probabilities * noise.sum(-1, keepdim=True))).sum()


class _Meter:
    """Rounding adds noise in proportion to each row's power, on inputs that the column scales have multiplied."""

    def __init__(self, layers: Layers, name: str, anchor: torch.Tensor) -> None:
        packed, self.anchor, self.total = layers.packed(name), anchor, 0.0
        self.row_power = torch.cat([coded_values(s.data, s.scheme).square_().mean(1) for _, s in packed.strips()])
        factors = column_factors(packed)
        self.factors = self.row_power.new_ones(packed.scheme.in_features) if factors is None else factors.float()

    def after_forward(self, module: nn.Module, args: Any, outputs: Any) -> Any:
        if not (args and isinstance(outputs, torch.Tensor)):
            return None
        device = self.factors.device
        if isinstance(module, nn.Embedding):
            by_token, by_output = self.row_power[args[0].flatten().to(device)], self.factors.square()
        elif args[0].shape[-1:] == self.factors.shape and outputs.shape[-1:] == self.row_power.shape:
            inputs = args[0].detach().reshape(-1, len(self.factors)).to(device) * self.factors
            # Error feedback all but removes the error along the inputs' mean and on the few outsized tokens.
            by_token, by_output = (inputs - inputs.mean(0)).square_().sum(1), self.row_power
            by_token = by_token.clamp(max=by_token.median() * LARGEST_ROW_POWER)
        else:
            return None
        if not outputs.requires_grad:
            outputs = outputs + self.anchor.to(outputs.device)
        outputs.register_hook(functools.partial(self._add, by_token, by_output))
        return outputs

    def _add(self, by_token: torch.Tensor, by_output: torch.Tensor, gradient: torch.Tensor) -> None:
        squares = gradient.reshape(-1, len(by_output)).to(by_output.device, torch.float32).square()
        self.total += float(by_token @ squares @ by_output)


def measure_sensitivity(layers: Layers, batches: list[Batch], expected: Mapping[str, float]) -> dict[str, float]:
    """By stored name. A weight that cannot be measured, such as a stack of experts, gets its `expected` share."""
    generator, anchor = torch.Generator().manual_seed(SEED), torch.zeros((), device="cpu", requires_grad=True)
    meters = {name: _Meter(layers, name, anchor) for name, t in layers.targets.items() if not t.scheme.experts}
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for name, meter in meters.items():
            for member in layers.targets[name].names:
                module = weight_named(layers.model, member).module
                stack.callback(module.register_forward_hook(meter.after_forward).remove)
        for parameter in layers.model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for probe in logging.tqdm(_probes(batches), desc="Measuring sensitivity"):
            torch.autograd.grad(_random_loss(probe.run(layers.model), generator), anchor, allow_unused=True)
            release_freed_memory()
    measured = {name: meter.total for name, meter in meters.items() if 0 < meter.total < torch.inf}
    unit = statistics.median([total / expected[name] for name, total in measured.items()] or [1.0])
    return {name: measured.get(name, unit * share) for name, share in expected.items()}
