"""The part that every packed module shares: where its weights live and how they come and go."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from hf_lowbit import backends
from hf_lowbit.backends import RunOptions
from hf_lowbit.nn.view import WeightView
from hf_lowbit.packing import PackedWeight
from hf_lowbit.scheme import Scheme

DATA_SUFFIX = "_packed"
COLUMN_SCALE_SUFFIX = "_column_scale"


class Slot(NamedTuple):
    """What a module remembers of a weight that it holds packed."""

    scheme: Scheme
    dtype: torch.dtype
    transposed: bool
    """The float module keeps it as `[..., in, out]`."""

    @property
    def float_shape(self) -> tuple[int, ...]:
        scheme = self.scheme
        return (*scheme.stack, scheme.in_features, scheme.out_features) if self.transposed else scheme.shape


def stored_tensors(name: str, weight: PackedWeight) -> dict[str, torch.Tensor]:
    """The tensors of the weight called `name`, under the names they have in a module and a checkpoint."""
    columns = {} if weight.column_scale is None else {name + COLUMN_SCALE_SUFFIX: weight.column_scale}
    return {name + DATA_SUFFIX: weight.data, **columns}


class PackedModule(nn.Module):
    """Mixed into a float module's class, so the module keeps its attributes, hooks and `isinstance` checks.

    The weight `name` is held in the integer parameters `name_packed` and `name_column_scale`, which
    `state_dict`, `.to()` and offloading treat like any other. The attribute `name` gives a `WeightView`.
    """

    float_class: type[nn.Module]
    slots: dict[str, Slot]
    run_options: RunOptions
    tied: list["PackedModule"]
    """The modules that share this one's `weight`, itself included; empty if none does."""

    def packed(self, name: str = "weight") -> PackedWeight:
        held: dict[str, Any] = self._parameters
        return PackedWeight(self.slots[name].scheme, held[name + DATA_SUFFIX], held.get(name + COLUMN_SCALE_SUFFIX))

    def dequantized(self, name: str = "weight", dtype: torch.dtype | None = None) -> torch.Tensor:
        """The weight as the float module would hold it."""
        slot = self.slots[name]
        weight = backends.dequantize(self.packed(name), dtype or slot.dtype)
        return weight.mT.contiguous() if slot.transposed else weight

    def store(self, name: str, weight: PackedWeight, dtype: torch.dtype, transposed: bool = False) -> None:
        """Holds `weight` in place of the float or packed weight `name`."""
        self._drop(name)
        self.slots[name] = Slot(weight.scheme, dtype, transposed)
        for key, tensor in stored_tensors(name, weight).items():
            self._parameters[key] = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)

    def share_weight(self, source: "PackedModule") -> None:
        """Ties this module's `weight` to the source's."""
        if source is self:
            return
        slot = source.slots["weight"]
        self.store("weight", source.packed(), slot.dtype, slot.transposed)
        source.tied = self.tied = source.tied or [source]
        self.tied.append(self)

    def unpack(self, name: str, dtype: torch.dtype | None = None) -> None:
        """Makes the weight a float parameter again, here and in the modules tied to this one."""
        with torch.inference_mode(False), torch.no_grad():
            weight = nn.Parameter(self.dequantized(name, dtype))
        for module in list(self.tied) or [self]:
            module._become_float(name, weight)

    def unpack_for_write(self, name: str) -> None:
        if self.packed(name).data.is_meta:
            raise RuntimeError("cannot write to a packed weight that is offloaded or not yet loaded")
        warnings.warn(
            "A packed weight was written to, so its layer is a float layer again. "
            "`hf_lowbit.quantize(model, config)` packs it anew.",
            stacklevel=1,
        )
        self.unpack(name)

    def _drop(self, name: str) -> None:
        for key in (name, name + DATA_SUFFIX, name + COLUMN_SCALE_SUFFIX):
            self._parameters.pop(key, None)
        self.slots.pop(name, None)
        if self.tied:
            self.tied.remove(self)
            self.tied = []

    def _become_float(self, name: str, weight: nn.Parameter | None) -> None:
        self._drop(name)
        self._parameters = {name: weight, **self._parameters}
        if not self.slots:
            del self.slots, self.run_options, self.tied
            self.__class__ = self.float_class  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("slots", ()):
            # The compiler cannot trace a view, and removes this call again if only the dtype or shape is read.
            return self.dequantized(name) if torch.compiler.is_compiling() else WeightView(self, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dict__.get("slots", ()):
            super().__setattr__(name, value)
        elif isinstance(value, WeightView):
            if name == value.weight_name == "weight" and value.is_packed and not value.steps:
                self.share_weight(value.module)
            else:
                self._become_float(name, nn.Parameter(value.read()))
        elif value is None or isinstance(value, nn.Parameter):
            self._become_float(name, value)
        else:
            raise TypeError(f"cannot assign {type(value).__name__} as the parameter {name!r}")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        for name, slot in self.slots.items():
            probe = torch.empty(0, dtype=slot.dtype, device=self.packed(name).data.device)
            self.slots[name] = slot._replace(dtype=fn(probe).dtype)
        return super()._apply(fn, recurse)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class is made at run time, so pickle cannot find it by name.
        from hf_lowbit.nn.classes import blank_module

        return blank_module, (self.float_class,), self.__getstate__()

    def describe_slots(self) -> str:
        return ", ".join(
            f"{name}: {slot.scheme.bits} bits in groups of {slot.scheme.group_size}"
            for name, slot in self.slots.items()
        )
