"""Lets a module keep its weight in a back end's layout, while whatever leaves the module has the stored bytes."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from hf_lowbit import backends
from hf_lowbit.backends import RunOptions, gpus
from hf_lowbit.formats.descriptor import descriptor_of, scheme_from_descriptor
from hf_lowbit.formats.weight import STORED, PackedWeight
from hf_lowbit.nn.slots import DATA_SUFFIX, Slot, SlotHolder, Tie


class LayoutKeeper(SlotHolder):
    """Repacked data replaces the stored data, so that a weight is in memory once."""

    may_repack = False
    """Set for plain linear layers by `prepare_backends`."""

    @property
    def is_repacked(self) -> bool:
        return bool(self._repacked_names())

    def _repacked_names(self) -> list[str]:
        return [name for name in self.slots if self.packed(name).layout != STORED]

    def _change_layout(self, name: str, change: Callable[[PackedWeight], PackedWeight]) -> None:
        old = self.packed(name)
        with torch.inference_mode(old.data.is_inference()):
            if (new := change(old)).data is not old.data:
                # The parameter stays the same object, for hooks and ties that hold on to it.
                old.data.data = new.data
                self.change_slot(name, layout=new.layout)

    def prepare_backend(self) -> None:
        """Readies the back end of each weight where it now is, and gives the weight that back end's layout."""
        for name in self.slots:
            data, dtype = self.packed(name).data, self.float_dtype(name)
            if type(data) is nn.Parameter and not data.is_meta:
                may_repack = self.may_repack and name == "weight" and not self.tied
                prepare = functools.partial(backends.prepare, dtype=dtype, run=self.run_options, may_repack=may_repack)
                self._change_layout(name, prepare)

    def _prepare_again(self) -> None:
        name = next(iter(self.slots))
        weight, dtype = self.packed(name), self.float_dtype(name)
        if gpus.describe(weight.data.device) is None:
            return self._restore()
        try:
            backends.choose(weight.scheme, weight.data.device, dtype, self.run_options.backend)
        except ValueError:
            # Half way through `model.cuda().half()`, say. Should it stay so, the first call raises this again.
            return self._restore()
        self.prepare_backend()

    def _restore(self) -> None:
        for name in self._repacked_names():
            self._change_layout(name, backends.stored)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        for name in self._repacked_names():
            data = self.packed(name).data
            if fn(data.new_empty(0)).device != data.device:
                self._restore()
        super()._apply(fn, recurse)
        self._prepare_again()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._repacked_names():
            # On the CPU, since a GPU that just holds the model has no room for a second one.
            destination[prefix + name + DATA_SUFFIX] = backends.stored(self.packed(name), torch.device("cpu")).data

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if is_replaced := any(prefix + name + DATA_SUFFIX in state_dict for name in self.slots):
            self._restore()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if is_replaced:
            self._prepare_again()

    def __getstate__(self) -> dict[str, Any]:
        """With the stored bytes, and with plain values in place of our own types."""
        restored = {
            name + DATA_SUFFIX: nn.Parameter(backends.stored(self.packed(name)).data, requires_grad=False)
            for name in self._repacked_names()
        }
        return super().__getstate__() | {
            "_parameters": {**self._parameters, **restored},
            "slots": {name: (descriptor_of(s.scheme), s.dtype, s.transposed) for name, s in self.slots.items()},
            "run_options": tuple(self.run_options),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        slots = {
            name: slot if isinstance(slot, Slot) else Slot(scheme_from_descriptor(slot[0]), *slot[1:])
            for name, slot in state["slots"].items()
        }
        state = state | {"slots": slots, "run_options": RunOptions(*state["run_options"])}
        # The first release has these two. Its list is complete only for the last of the tied modules to be filled.
        tied, _ = state.pop("tied", ()), state.pop("dtype_witness", None)
        super().__setstate__(state)
        tie = self.tie or Tie()
        for module in [self] if self.tie else tied:
            tie.join(module)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # A copy stays on the same device, so it can keep the layout.
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__() | {"_parameters": {**self._parameters}}, memo))
        return twin
