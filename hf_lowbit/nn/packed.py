"""The part that every packed module shares: where its weights live and how they come and go."""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.nn.layouts import LayoutKeeper
from hf_lowbit.nn.slots import TENSOR_SUFFIXES, Slot, SlotHolder, stored_tensors
from hf_lowbit.nn.view import WeightView, live_views


def change_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    old_forward = type(module).forward
    module.__class__ = new_class
    # The hooks that move or offload a module keep its `forward` as it was when they were added.
    for key, value in list(vars(module).items()):
        if isinstance(value, types.MethodType) and value.__self__ is module and value.__func__ is old_forward:
            vars(module)[key] = types.MethodType(new_class.forward, module)


class PackedModule(LayoutKeeper):
    """Mixed into a float module's class, so the module keeps its attributes, hooks and `isinstance` checks.

    The attribute named for a packed weight gives a `WeightView`.
    """

    float_class: type[nn.Module]

    def store(self, name: str, weight: PackedWeight, dtype: torch.dtype, transposed: bool = False) -> None:
        """Holds `weight` in place of the float or packed weight `name`."""
        self._drop(name)
        self.slots[name] = Slot(weight.scheme, dtype, transposed, weight.layout)
        for key, tensor in stored_tensors(name, weight).items():
            self._parameters[key] = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)

    def share_weight(self, source: SlotHolder) -> None:
        """Ties this module's `weight` to the source's."""
        if source is self or source in self.tied:
            return
        slot = source.slots["weight"]
        self.store("weight", source.packed(), slot.dtype, slot.transposed)
        self.dtype_witness = source.dtype_witness
        source.tied = self.tied = source.tied or [source]
        self.tied.append(self)

    def unpack(self, name: str, dtype: torch.dtype | None = None) -> None:
        """Makes the weight a float parameter again, here and in the modules tied to this one."""
        with torch.inference_mode(False), torch.no_grad():
            weight = nn.Parameter(self.dequantized(name, dtype))
        modules, keeper = list(self.tied) or [self], nn.Module()
        keeper.register_parameter(name, weight)
        for view in [view for module in modules for view in live_views(module, name)]:
            view.bind(keeper)
        for module in modules:
            module._become_float(name, weight)

    def unpack_for_write(self, name: str) -> None:
        if any(module.is_offloaded or module.is_sharded for module in self.tied or [self]):
            raise RuntimeError("cannot write to or train a packed weight that is offloaded, sharded or not yet loaded")
        warnings.warn(
            "A packed weight was written to or made trainable, so its layer is a float layer again. "
            "`hf_lowbit.quantize(model, config)` packs it anew.",
            stacklevel=1,
        )
        self.unpack(name)

    def _keeper_of(self, name: str) -> Self:
        """Another module with this very weight: one that is tied to it, or else a new one that belongs to no model."""
        if others := [module for module in self.tied if module is not self]:
            return others[0]
        keeper = object.__new__(type(self))
        vars(keeper).update(vars(self), slots={name: self.slots[name]}, tied=[])
        return keeper

    def _drop(self, name: str) -> None:
        # Whoever kept the old `.weight` keeps its values, as with a float parameter.
        if views := live_views(self, name):
            keeper = self._keeper_of(name)
            for view in views:
                view.bind(keeper)
        # A new dict, since a caller may be in the middle of `parameters()`.
        keys = (name, *(name + suffix for suffix in TENSOR_SUFFIXES))
        self._parameters = {key: value for key, value in self._parameters.items() if key not in keys}
        self.slots.pop(name, None)
        if self.tied:
            self.tied.remove(self)
            self.tied = []

    def _become_float(self, name: str, weight: nn.Parameter | None) -> None:
        self._drop(name)
        self._parameters = {name: weight, **self._parameters}
        if not self.slots:
            del self.slots, self.run_options, self.tied
            for optional in ("dtype_witness", "may_repack"):
                vars(self).pop(optional, None)
            change_class(self, self.float_class)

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
            probe = torch.empty(0, dtype=self.float_dtype(name), device=self.packed(name).data.device)
            self.slots[name] = slot._replace(dtype=fn(probe).dtype)
        if self.dtype_witness and self.dtype_witness[0].dtype == torch.float32:
            self.dtype_witness = ()  # the slots have caught up
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        # Under `strict=False` a float weight would be passed over in silence.
        for name in [name for name in self.slots if prefix + name in state_dict]:
            if state_dict[prefix + name].is_floating_point():
                self.unpack_for_write(name)
        load = super()._load_from_state_dict if isinstance(self, PackedModule) else self._load_from_state_dict
        load(state_dict, prefix, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        is_copied_alone = not memo
        twin = super().__deepcopy__(memo)
        for name in twin.slots if is_copied_alone else ():
            for tensor in stored_tensors(name, twin.packed(name)).values():
                vars(tensor)["requires_grad_"] = functools.partial(twin._unpack_to_train, name, tensor)
        return twin

    def _unpack_to_train(self, name: str, tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        # PEFT copies each of its `modules_to_save`, calls this on their tensors, and then trains or loads floats.
        if name in getattr(self, "slots", ()):
            self.unpack_for_write(name)
        return tensor

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for name in list(self.slots) if requires_grad else ():
            self.unpack_for_write(name)
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def describe_slots(self) -> str:
        return ", ".join(
            f"{name}: {slot.scheme.bits} bits in groups of {slot.scheme.group_size}"
            for name, slot in self.slots.items()
        )
