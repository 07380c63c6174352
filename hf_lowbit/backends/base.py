"""What a back end is."""

from abc import ABC, abstractmethod

import torch

from hf_lowbit import packing
from hf_lowbit.backends.gpu.bitblas_layout import stored
from hf_lowbit.packing import PackedWeight
from hf_lowbit.scheme import Scheme


class BackendFailure(RuntimeError):
    """A kernel did not build, or disagreed with the reference. Nothing that it computed has been used."""


class Backend(ABC):
    name: str
    reads_repacked = False
    """Whether it also takes a weight in BitBLAS's layout."""

    @abstractmethod
    def refusal(self, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this back end cannot run such a layer, or `None` if it can."""

    @abstractmethod
    def matmul(
        self, inputs: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, int8_activations: bool
    ) -> torch.Tensor:
        """`inputs [..., in] @ weight.T + bias` for one matrix, in the inputs' dtype, outside autograd."""

    def adopt(self, weight: PackedWeight, dtype: torch.dtype, may_repack: bool) -> PackedWeight:
        """Gets ready for a layer, and returns its weight in the layout that it should keep."""
        return stored(weight)

    def routed_matmul(self, inputs: torch.Tensor, experts: torch.Tensor, stack: PackedWeight) -> torch.Tensor | None:
        """Each row times its own matrix of the stack, or `None` if a loop over the experts is the better way."""
        return None

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        return packing.dequantize(weight, dtype)

    def lookup(self, indices: torch.Tensor, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        """The rows `indices [...]` of one matrix, as `[..., in]`."""
        scheme = weight.scheme
        flat = indices.reshape(-1)
        if not len(flat):
            return weight.data.new_empty(*indices.shape, scheme.in_features, dtype=dtype)
        # Selecting from a range has torch reject a bad index, and on a GPU without stalling the host.
        rows = torch.arange(scheme.out_features, device=flat.device).index_select(0, flat)
        values = packing.grid_values(*packing.gather_rows(weight.data, scheme, rows))
        return packing.restore_rows(values, weight).to(dtype).reshape(*indices.shape, scheme.in_features)
