"""What a back end is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch

from hf_lowbit.backends.gpus import Gpu
from hf_lowbit.backends.layouts import Layout, stored
from hf_lowbit.formats.scheme import WIDTHS, Scheme
from hf_lowbit.formats.tiles import gather_rows
from hf_lowbit.formats.weight import STORED, PackedWeight, coded_values, dequantize, restore_rows


class Obstacle(NamedTuple):
    problem: str
    remedy: str | None = None


class BackendFailure(RuntimeError):
    """A kernel did not build, or disagreed with the reference. Nothing that it computed has been used."""


class Backend(ABC):
    name: str
    title: str
    """Its name in a sentence."""
    runs_on_gpu: bool | None = None
    """Whether `"auto"` tries it on GPUs or on other devices; `None` for both."""
    widths: Iterable[int] = WIDTHS
    only_dtype: torch.dtype | None = None
    layout: Layout | None = None
    """Its own, which it gives to the linear layers that may be repacked."""
    stand_in: str | None = None
    """The back end for the layers that cannot have that layout."""

    def obstacle(self, gpu: Gpu | None) -> Obstacle | None:
        """What keeps it from serving any layer here. A back end for GPUs is asked about one."""
        return None

    def reads(self, layout: str) -> bool:
        return layout == STORED

    @abstractmethod
    def refusal(self, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this back end cannot run such a layer, or `None` if it can."""

    @abstractmethod
    def matmul(
        self, inputs: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, int8_activations: bool
    ) -> torch.Tensor:
        """`inputs [..., in] @ weight.T + bias` for one matrix, in the inputs' dtype, outside autograd."""

    def build(self, layers: Iterable[tuple[Scheme, torch.device]], *, retry: bool) -> None:
        """A chance to build several layers' kernels side by side, before each is prepared."""
        return None

    def prepare(self, weight: PackedWeight, dtype: torch.dtype, may_repack: bool) -> PackedWeight:
        """Gets ready for a layer, and returns its weight in the layout that it should keep."""
        return stored(weight)

    def repacking_refusal(self, weight: PackedWeight) -> str | None:
        """Why these very values cannot have its layout."""
        return None

    def added_bytes(self, scheme: Scheme) -> int:
        """At most what its layout adds to a weight, for a plan."""
        return 0

    def forget(self) -> None:
        """Drops what it has built and checked in this process."""
        return None

    def routed_matmul(self, inputs: torch.Tensor, experts: torch.Tensor, stack: PackedWeight) -> torch.Tensor | None:
        """Each row times its own matrix of the stack, or `None` if a loop over the experts is the better way."""
        return None

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        return dequantize(weight, dtype)

    def input_gradient(self, gradient: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
        """`gradient [..., out] @ weight` for one matrix, outside autograd."""
        return gradient @ self.dequantize(weight, gradient.dtype)

    def lookup(self, indices: torch.Tensor, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        """The rows `indices [...]` of one matrix, as `[..., in]`."""
        scheme = weight.scheme
        flat = indices.reshape(-1)
        if not len(flat):
            return weight.data.new_empty(*indices.shape, scheme.in_features, dtype=dtype)
        # Selecting from a range has torch reject a bad index, and on a GPU without stalling the host.
        rows = torch.arange(scheme.out_features, device=flat.device).index_select(0, flat)
        values = coded_values(*gather_rows(weight.data, scheme, rows))
        return restore_rows(values, weight).to(dtype).reshape(*indices.shape, scheme.in_features)
