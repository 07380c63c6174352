"""The fused experts of a mixture, on packed weights."""

from typing import Any

import torch
from torch.nn import functional

from hf_lowbit import compat
from hf_lowbit.backends.grouped import grouped_matmul
from hf_lowbit.nn.packed import PackedModule


class LowBitExperts(PackedModule):
    """Multiplies each expert that got tokens, and no other."""

    margins: tuple[tuple[str, tuple[int, int]], ...] = ()
    """By weight, the columns on either side of a tensor-parallel shard that complete its groups."""

    def _project(self, name: str, inputs: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        if name in self.slots:
            margins = dict(self.margins).get(name)
            widened = inputs if margins is None else functional.pad(inputs, margins)
            outputs = grouped_matmul(widened, experts, self.packed(name), self.run_options)
        else:
            outputs = self._project_in_float(getattr(self, name), inputs, experts)
        if self.has_bias:
            outputs = outputs + getattr(self, f"{name}_bias")[experts.clamp(max=self.num_experts - 1)]
        return outputs

    def _project_in_float(self, stack: torch.Tensor, inputs: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        stack = stack if self.is_transposed else stack.mT
        counts = experts.clamp(max=len(stack) - 1).bincount(minlength=len(stack)).tolist()
        return torch.cat([rows @ matrix for rows, matrix in zip(inputs.split(counts), stack, strict=True)])

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        experts, order = top_k_index.flatten().sort(stable=True)
        tokens = hidden_states[order // top_k_index.shape[-1]]
        if self.has_gate:
            inner = compat.apply_gate(self, self._project("gate_up_proj", tokens, experts))
        else:
            inner = self.act_fn(self._project("up_proj", tokens, experts))
        outputs = self._project("down_proj", inner, experts)
        if compat.has_post_expert_norm(self):
            outputs = compat.apply_post_expert_norm(self, outputs, experts.clamp(max=self.num_experts - 1))
        if compat.may_be_expert_parallel(self):  # an index past the last marks an expert that lives on another rank
            outputs = outputs.masked_fill((experts >= self.num_experts)[:, None], 0.0)
        weighted = outputs[order.argsort()].unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(-2).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return self.describe_slots()
