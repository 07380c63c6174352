"""A linear layer on a packed weight."""

import torch
from torch.nn import functional

from hf_lowbit import backends
from hf_lowbit.nn.packed import PackedModule


class LowBitLinear(PackedModule):
    """A packed `nn.Linear` or `Conv1D`, and still an instance of the class it was."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        held = self._parameters
        if (given := held.get("weight")) is not None:  # by `functional_call`
            return functional.linear(input, given.T if self.slots["weight"].transposed else given, held.get("bias"))
        return backends.matmul(input, self.packed(), held.get("bias"), self.run_options)

    def __repr__(self) -> str:
        scheme, has_bias = self.slots["weight"].scheme, self._parameters.get("bias") is not None
        return (
            f"{type(self).__name__}(in_features={scheme.in_features}, out_features={scheme.out_features}, "
            f"bias={has_bias}, {self.describe_slots()})"
        )
