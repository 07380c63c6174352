"""What a back end is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from hf_lowbit.backends import gpus
from hf_lowbit.backends.dispatch import Dispatch, Routes, dispatch_for
from hf_lowbit.backends.gpus import Gpu
from hf_lowbit.backends.layouts import Layout, stored
from hf_lowbit.formats.scheme import WIDTHS, Scheme
from hf_lowbit.formats.tiles import gather_rows
from hf_lowbit.formats.weight import STORED, PackedWeight, coded_values, dequantize, restore_rows

Kernel = Callable[..., torch.Tensor]
"""`[..., out]` from contiguous inputs, a weight and a bias, on the current device."""


class Obstacle(NamedTuple):
    problem: str
    remedy: str | None = None


class BackendFailure(RuntimeError):
    """A kernel did not build, or disagreed with the reference. Nothing that it computed has been used."""


def _listed(values: Iterable[object]) -> str:
    *others, last = (str(value).removeprefix("torch.") for value in values)
    return f"{', '.join(others)} and {last}" if others else last


class Backend(ABC):
    """It says what it takes, and is one row of `selection.BACKENDS`."""

    name: str
    title: str
    """Its name in a sentence."""
    runs_on_gpu: bool | None = None
    """Whether `"auto"` tries it on GPUs or on other devices; `None` for both."""
    widths: Iterable[int] = WIDTHS
    dtypes: tuple[torch.dtype, ...] = ()
    """Of the activations. Without any, it takes all."""
    layout: Layout | None = None
    """Its own, which it gives to the linear layers that may be repacked."""
    stand_in: str | None = None
    """The back end for the layers that cannot have that layout."""

    @property
    def only_dtype(self) -> torch.dtype | None:
        return self.dtypes[0] if len(self.dtypes) == 1 else None

    def runs_on(self, device: torch.device) -> bool:
        return True

    def obstacle(self, gpu: Gpu | None) -> Obstacle | None:
        """What keeps it from serving any layer here. A back end for GPUs is asked about one."""
        return None

    def needs_autotuning(self, gpu: Gpu) -> bool:
        """Whether `"auto"` takes it on this GPU only where it was measured to be the fastest."""
        return False

    def reads(self, layout: str) -> bool:
        return layout == STORED

    def refusal(self, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this back end cannot run such a layer, or `None` if it can."""
        if not self.runs_on(device):
            return f"it needs {'a GPU' if self.runs_on_gpu else 'the CPU'}, and the layer is on {device.type}"
        obstacle = self.obstacle(gpus.describe(device))
        return self.layer_refusal(scheme, dtype) if obstacle is None else obstacle.problem

    def layer_refusal(self, scheme: Scheme, dtype: torch.dtype) -> str | None:
        """The part of `refusal` that holds on any machine."""
        if scheme.bits not in self.widths:
            return f"it takes {_listed(self.widths)} bits, not {scheme.bits}"
        if self.name not in scheme.rules.backends:
            return f"it has no kernel for the {scheme.code} code"
        if self.dtypes and dtype not in self.dtypes:
            return f"it takes {_listed(self.dtypes)}, not {_listed([dtype])}"
        return None

    @abstractmethod
    def matmul(
        self, inputs: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, int8_activations: bool
    ) -> torch.Tensor:
        """`inputs [..., in] @ weight.T + bias` for one matrix, in the inputs' dtype, outside autograd."""

    def build(self, layers: Iterable[tuple[Scheme, torch.device]], *, retry: bool) -> None:
        """A chance to build several layers' kernels side by side, before each is prepared."""
        return None

    def build_ahead(self, schemes: Iterable[Scheme], dtype: torch.dtype, machine: Iterable[Gpu]) -> list[Path]:
        """Builds the kernels of linear layers for GPUs that need not be here, and returns their folders."""
        return []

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


class GpuBackend(Backend):
    """Has several kernels for a matmul, among which autotuning chooses by rows. None waits for the host."""

    runs_on_gpu = True

    def runs_on(self, device: torch.device) -> bool:
        return gpus.describe(device) is not None

    @abstractmethod
    def routes(self, weight: PackedWeight, gpu: Gpu, dtype: torch.dtype) -> Routes: ...

    @abstractmethod
    def kernel(self, route: str, weight: PackedWeight, rows: int) -> Kernel:
        """Unchecked, and for calls that are all alike."""

    def dispatch(self, weight: PackedWeight, device: torch.device, dtype: torch.dtype) -> Dispatch:
        gpu = gpus.gpu_of(device)
        return dispatch_for(weight.scheme, gpu, dtype, self.routes(weight, gpu, dtype))

    def tune(self, weight: PackedWeight) -> None:
        """A slow search for better kernels for this layer, in a back end that has one."""
