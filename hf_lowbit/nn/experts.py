"""The fused experts of a mixture, on packed weights."""

from typing import Any

import torch

from hf_lowbit import backends
from hf_lowbit.nn.packed import PackedModule


def follows_experts_protocol(float_class: type) -> bool:
    """Whether Transformers' `use_experts_implementation` describes the class, as it does for most mixtures."""
    return hasattr(float_class, "_apply_gate")


class LowBitExperts(PackedModule):
    """Multiplies each expert that got tokens, and no other."""

    def _project(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        bias = getattr(self, f"{name}_bias")[expert] if self.has_bias else None
        if name in self.slots:
            return backends.matmul(inputs, self.packed(name).expert(expert), bias, self.run_options)
        weight = getattr(self, name)[expert]
        return torch.nn.functional.linear(inputs, weight.T if self.is_transposed else weight, bias)

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        choices, order = top_k_index.flatten().sort(stable=True)
        experts, counts = (values.tolist() for values in choices.unique_consecutive(return_counts=True))
        result = hidden_states.new_zeros(top_k_index.numel(), hidden_states.shape[-1])
        for expert, positions in zip(experts, order.split(counts), strict=True):
            if expert >= self.num_experts:  # marks a token whose expert lives on another rank
                continue
            tokens = hidden_states[positions // top_k_index.shape[-1]]
            if self.has_gate:
                inner = self._apply_gate(self._project("gate_up_proj", expert, tokens))
            else:
                inner = self.act_fn(self._project("up_proj", expert, tokens))
            outputs = self._project("down_proj", expert, inner)
            if self.has_post_expert_norm:
                outputs = self._apply_post_expert_norm(outputs, torch.full_like(positions, expert))
            result[positions] = outputs.to(result.dtype)
        weighted = result.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(-2).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return self.describe_slots()
