"""Plain torch on any device: the definition of the right result. It never rounds activations."""

import torch

from hf_lowbit.backends.base import Backend
from hf_lowbit.formats.weight import PackedWeight, coded_values, transform_input


class ReferenceBackend(Backend):
    name, title = "reference", "the reference"

    def matmul(
        self, inputs: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, int8_activations: bool
    ) -> torch.Tensor:
        weight.check()
        result = inputs.new_empty(*inputs.shape[:-1], weight.scheme.out_features)
        if inputs.is_meta:
            return result
        wide = torch.promote_types(inputs.dtype, torch.float32)
        with torch.autocast(inputs.device.type, enabled=False):
            transformed = transform_input(inputs.to(wide), weight)
            for rows, strip in weight.strips():
                outputs = transformed @ coded_values(strip.data, strip.scheme).to(wide).T
                result[..., rows] = outputs if bias is None else outputs + bias[rows]
        return result
