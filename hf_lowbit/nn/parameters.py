"""What `model.parameters()` shows of a packed module.

Other libraries walk a model's parameters to learn its dtype, find a layer by its rows, unfreeze it or broadcast it.
For each packed weight they meet a `StandIn`, and then the bytes, which is all that takes memory.
"""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_lowbit import compat
from hf_lowbit.nn.slots import COLUMN_DTYPES, DATA_SUFFIX, SlotHolder
from hf_lowbit.nn.view import WeightView

STAND_IN_SUFFIX = "_stand_in"
_DATA: Any = Tensor.data
WRITES = re.compile(r"(?!requires_grad|share_memory|detach)_?[a-z]\w*[a-z]_|__setitem__")
"""The names of torch's operations in place."""


class FrozenParameter(nn.Parameter):
    """Integers, which a loop that unfreezes every parameter passes over."""

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), requires_grad=False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), requires_grad=False).__reduce_ex__(protocol)


class ColumnBytes(FrozenParameter):
    """The memory of a column tensor as int8, which any cast keeps. Neither gloo nor NCCL broadcasts int16."""

    source: Tensor

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        value = value.to(torch.int8)  # from a loop that casts every small parameter; any float holds a byte exactly
        self.source.data = value.view(self.source.dtype)
        _DATA.__set__(self, value)


class EmptyPlaceholder(Tensor):
    """A stand-in, or its `.data`. A write to no values would be lost without a word."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with compat.DisableTorchFunctionSubclass():
            written = compat.tree_leaves(args[:1] or kwargs.get("tensor")) if WRITES.fullmatch(name) else ()
            is_from_its_like = name == "copy_" and isinstance(args[1], Tensor) and not args[1].numel()
            if any(isinstance(tensor, EmptyPlaceholder) for tensor in written) and not is_from_its_like:
                raise RuntimeError(
                    f"cannot call `{name}` on this parameter: it stands for a packed weight and holds no values. "
                    "Write to the layer's `.weight`, or `dequantize()` the model first."
                )
            result = func(*args, **kwargs)
            return result.as_subclass(EmptyPlaceholder) if func is Tensor.detach else result


class StandIn(compat.LoadedParameter, EmptyPlaceholder, FrozenParameter):
    """Has a packed weight's dtype, device and rows, and no columns. Unfrozen, it becomes the float weight itself."""

    owner: weakref.ref[SlotHolder]
    weight_name: str

    def _module(self) -> SlotHolder | None:
        module = self.owner()
        return module if self.weight_name in getattr(module, "slots", ()) else None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and (module := self._module()) is not None:
            module.unpack_for_write(self.weight_name)
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (module := self._module()) is not None:
            if value.numel():
                getattr(module, self.weight_name).data = value
            else:
                module.change_slot(self.weight_name, dtype=value.dtype)
        _DATA.__set__(self, value)

    def become(self, values: Tensor) -> nn.Parameter:
        """Whoever holds this parameter, such as an optimizer, then holds the weight."""
        _DATA.__set__(self, values)
        vars(self).clear()
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        return self.requires_grad_()


def stand_in_key(name: str) -> str:
    # Under their own names, PEFT's `target_parameters` would adapt stacks of experts that nothing reads.
    return name if name == "weight" else name + STAND_IN_SUFFIX


class ParameterTable(dict[str, Any]):
    """A packed module's `_parameters`. It holds the stored tensors, and `items`, which torch's walks call, differs."""

    def __init__(self, held: dict[str, Any], module: SlotHolder) -> None:
        super().__init__(held)
        self.owner = weakref.ref(module)
        self.shown: dict[str, Any] = {}
        """Kept, since torch tells parameters apart by identity."""
        self.is_plain = False

    @contextlib.contextmanager
    def plain(self) -> Iterator[None]:
        """For the module's own moving, saving and loading, `items` gives what is held."""
        was_plain, self.is_plain = self.is_plain, True
        try:
            yield
        finally:
            self.is_plain = was_plain

    def _stood_for(self) -> dict[str, str]:
        return {stand_in_key(name): name for name in getattr(self.owner(), "slots", ())}

    def _shared(self) -> dict[str, Any]:
        """Tied modules show the same objects."""
        module: Any = self.owner()
        return getattr(module.holder._parameters, "shown", self.shown)

    def stand_in(self, name: str) -> StandIn:
        module: Any = self.owner()
        shown, slot, device = self._shared(), module.slots[name], module.holder.packed(name).data.device
        wanted = StandIn, (*slot.float_shape[:-1], 0), slot.dtype, device
        found: Any = shown.get(name)
        with compat.DisableTorchFunctionSubclass():  # `generate` comes here for each token, by `model.device`
            is_current = found is not None and (type(found), found.shape, found.dtype, found.device) == wanted
        if not is_current:
            with torch.inference_mode(False):
                found = shown[name] = StandIn(torch.empty(wanted[1], dtype=slot.dtype, device=device), False)
        found.owner, found.weight_name = weakref.ref(module.holder), name
        return found

    def _as_bytes(self, key: str, tensor: Any) -> Any:
        if type(tensor) is not nn.Parameter or tensor.dtype not in COLUMN_DTYPES.values():
            return tensor
        found = (shown := self._shared()).get(key)
        if found is None or found.source is not tensor or found.untyped_storage() is not tensor.untyped_storage():
            with torch.inference_mode(tensor.is_inference()):
                found = shown[key] = ColumnBytes(tensor.detach().view(torch.int8), False)
            found.source = tensor
        self.shown[key] = found  # for the compiler, which cannot follow a tie
        return found

    def items(self) -> Any:
        if torch.compiler.is_compiling() or self.is_plain or not (names := self._stood_for()):
            return super().items()
        stand_ins = {key: self.stand_in(name) for key, name in names.items()}
        return (stand_ins | {key: self._as_bytes(key, tensor) for key, tensor in super().items()}).items()

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (not torch.compiler.is_compiling() and key in self._stood_for())

    def __missing__(self, key: str) -> StandIn:
        return self.stand_in(self._stood_for()[key])

    def __delitem__(self, key: str) -> None:
        """Pruning and weight norms do this, and then set the weight as a plain attribute."""
        if key in (names := self._stood_for()):
            return delattr(self.owner(), names[key])
        super().__delitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        """Takes back what `items` gave, from `functional_call`, `replicate` or accelerate."""
        if key in self._stood_for():
            is_own_view = isinstance(value, WeightView) and value.module is self.owner() and not value.steps
            if value is None or is_own_view or isinstance(value, StandIn) or not value.numel():
                self.pop(key, None)
                return
            if key != "weight":
                raise ValueError(f"{key} stands for packed experts and takes no values; `dequantize()` the model first")
        elif key == "weight" + DATA_SUFFIX and type(value) is nn.Parameter and value.is_meta and value.ndim == 1:
            # Offloading leaves a back end's layout behind: it brings back the bytes of a state dict.
            module: Any = self.owner()
            value = nn.Parameter(value.new_empty(module.slots["weight"].scheme.data_shape), requires_grad=False)
        elif isinstance(value, ColumnBytes):
            value = value.source
        elif getattr(value, "dtype", None) == torch.int8:
            value = next((value.view(dtype) for end, dtype in COLUMN_DTYPES.items() if key.endswith(end)), value)
        super().__setitem__(key, value)
