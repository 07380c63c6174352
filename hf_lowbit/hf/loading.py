"""Quantizes each tensor as Transformers reads it, so that the float model never exists."""

from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import ConversionOps

from hf_lowbit.backends import RunOptions
from hf_lowbit.hf.modules import install_target, pack_tensor, weight_named
from hf_lowbit.nn import stored_tensors
from hf_lowbit.packing import PackedWeight
from hf_lowbit.planning.layers import Assignment


class QuantizeOnLoad(ConversionOps):
    """A layer stays a float layer on the meta device until its weight arrives."""

    def __init__(self, assignment: Assignment, run_options: RunOptions) -> None:
        self.targets = {name: target for target in assignment.targets.values() for name in target.names}
        self.run_options = run_options
        self.arrived: set[str] = set()
        self.missing: set[str] = set()
        self.error: Exception | None = None

    def convert(self, input_dict: dict[str, Any], *, model: Any, missing_keys: set[str], **kwargs: Any) -> Any:
        self.missing = missing_keys
        converted: dict[str, torch.Tensor] = {}
        for name, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            converted |= self._pack(model, name, tensor) if name in self.targets else {name: tensor}
        return converted

    def _pack(self, model: Any, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        target = self.targets[name]
        # A file may hold a tied weight twice, with other values. Transformers ties them only if they are equal.
        target = target._replace(names=(name, *(n for n in target.names if n != name and n not in self.arrived)))
        self.arrived.add(name)
        packed = None
        if self.error is None:
            try:
                packed = pack_tensor(weight_named(model, name), tensor, target.scheme)
            except Exception as error:
                # Transformers would reduce it to a line in a log and go on, so `finish` raises it instead.
                self.error = error
        scheme, *tensors = packed or PackedWeight.empty(target.scheme, tensor.device)
        shared = PackedWeight(scheme, *(t if t is None else nn.Parameter(t, requires_grad=False) for t in tensors))  # type: ignore[arg-type]
        # The loader itself puts the tensors in place, or on disk.
        install_target(model, target, PackedWeight.empty(scheme, "meta"), self.run_options)
        self.missing.difference_update(target.names)
        return {key: value for other in target.names for key, value in stored_tensors(other, shared).items()}

    def finish(self, model: Any) -> None:
        """Raises what went wrong while loading, and packs any weight that a conversion carried past `convert`."""
        if self.error is not None:
            raise self.error
        for name, target in self.targets.items():
            weight = weight_named(model, name)
            if weight.is_packed:
                continue
            if self.arrived and name not in self.missing:
                install_target(model, target, pack_tensor(weight, weight.tensor, target.scheme), self.run_options)
            elif isinstance(weight.module, nn.Embedding) or any(part.isdigit() for part in name.split(".")):
                # Any other absent layer is a new head or pooler, which Transformers reports and the user trains.
                raise ValueError(f"the checkpoint {model.config.name_or_path} lacks the tensor {name}")
        refuse_non_finite(model)


def refuse_non_finite(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        local = getattr(parameter, "_local_tensor", parameter).detach()
        if local.is_floating_point() and local.numel() and not local.is_meta:
            if not torch.stack(torch.aminmax(local)).isfinite().all():
                raise ValueError(f"cannot quantize the model: {name} holds NaN or infinite values")
