"""An embedding on a packed weight."""

import torch

from hf_lowbit import backends
from hf_lowbit.nn.packed import PackedModule


class LowBitEmbedding(PackedModule):
    """A packed `nn.Embedding`, and still an instance of the class it was. It dequantizes only the rows asked for."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self._parameters.get("weight") is not None:  # by `functional_call`
            return super().forward(input)
        return backends.lookup(input, self.packed(), self.float_dtype(), self.run_options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.describe_slots()}"
