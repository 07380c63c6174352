"""Where a module keeps its packed weights, and how they are read."""

import weakref
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from hf_lowbit import backends, compat
from hf_lowbit.backends import RunOptions
from hf_lowbit.formats.scheme import CODES, Scheme
from hf_lowbit.formats.weight import STORED, PackedWeight, column_factors
from hf_lowbit.pickles import PickledByName

DATA_SUFFIX = "_packed"
COLUMN_DTYPES = dict(code.columns for code in CODES.values() if code.columns)
"""By suffix."""
TENSOR_SUFFIXES = (DATA_SUFFIX, *COLUMN_DTYPES)


class Slot(NamedTuple):
    """What a module remembers of a weight that it holds packed."""

    scheme: Scheme
    dtype: torch.dtype
    transposed: bool
    """The float module keeps it as `[..., in, out]`."""
    layout: str = STORED

    @property
    def float_shape(self) -> tuple[int, ...]:
        scheme = self.scheme
        return (*scheme.stack, scheme.in_features, scheme.out_features) if self.transposed else scheme.shape


def stored_tensors(name: str, weight: PackedWeight) -> dict[str, torch.Tensor]:
    """The tensors of the weight called `name`, under the names they have in a module and a checkpoint."""
    kind = weight.scheme.rules.columns
    columns = {} if kind is None or weight.columns is None else {name + kind.suffix: weight.columns}
    return {name + DATA_SUFFIX: weight.data, **columns}


class Tie(PickledByName):
    """Held by the modules that share a weight. It refers to them weakly, and their copies join its copy."""

    members: tuple[weakref.ref[Any], ...] = ()

    def modules(self) -> list[Any]:
        return [module for member in self.members if (module := member()) is not None]

    def join(self, module: "SlotHolder") -> None:
        module.tie, self.members = self, (*self.members, weakref.ref(module))

    def leave(self, module: "SlotHolder") -> None:
        module.tie, self.members = None, tuple(member for member in self.members if member() is not module)

    def __getstate__(self) -> None:
        return None


class SlotHolder(nn.Module):
    """The weight `name` is held in the integer parameters `name_packed` and, for example, `name_column_scale`."""

    slots: dict[str, Slot]
    run_options: RunOptions
    tie: Tie | None = None

    @property
    def tied(self) -> list[Any]:
        """The modules that share this one's `weight`, itself included; empty if none does."""
        modules = [] if self.tie is None else self.tie.modules()
        return modules if len(modules) > 1 else []

    @property
    def holder(self) -> Self:
        """The one module that stands for all those tied to this one."""
        return self.tied[0] if self.tied else self

    def float_dtype(self, name: str = "weight") -> torch.dtype:
        """The dtype that the float weight would have by now."""
        return self.slots[name].dtype

    def change_slot(self, name: str, **fields: Any) -> None:
        """Here and in the modules tied to this one."""
        for module in self.tied or [self]:
            module.slots[name] = module.slots[name]._replace(**fields)

    def packed(self, name: str = "weight") -> PackedWeight:
        held: dict[str, Any] = self._parameters
        scheme, _, _, layout = self.slots[name]
        columns = None if (kind := scheme.rules.columns) is None else held[name + kind.suffix]
        if kind is not None and torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            # A strict export finds each tensor's name among what `parameters()` showed it before tracing.
            columns = getattr(held, "shown", {}).get(name + kind.suffix, columns)
        data = held[name + DATA_SUFFIX]
        if layout != STORED and data.ndim == 2 + bool(scheme.experts) and data.shape == scheme.data_shape:
            layout = STORED  # put here from a state dict, as offloading does
        return PackedWeight(scheme, data, columns, layout)

    def dequantized(self, name: str = "weight", dtype: torch.dtype | None = None) -> torch.Tensor:
        """The weight as the float module would hold it."""
        slot = self.slots[name]
        if hasattr(self.packed(name).data, "placements"):
            raise RuntimeError("cannot read a packed weight while FSDP has it sharded; call `unshard()` first")
        weight = backends.dequantize(self.packed(name), dtype or self.float_dtype(name), self.run_options.backend)
        return weight.mT.contiguous() if slot.transposed else weight

    @property
    def is_offloaded(self) -> bool:
        # While a hook has the tensors loaded for a call, they are still not the module's to change.
        return bool(compat.offload_hooks(self)) or any(self.packed(n).data.is_meta for n in self.slots)

    @property
    def is_sharded(self) -> bool:
        return compat.is_sharded(self)

    def rescale(self, name: str, factor: float) -> bool:
        """Multiplies the weight by a number if its column scales can take that exactly, and says whether it did."""
        scales = column_factors(self.packed(name))
        if scales is None or self.is_offloaded or not torch.equal((scales * factor).double(), scales.double() * factor):
            return False
        scales.detach().mul_(factor)
        return True

    def unpack_for_write(self, name: str) -> None:
        """Makes the weight a float parameter again, since someone is about to change it."""
        raise NotImplementedError
