"""Lets a module keep its weight in BitBLAS's layout, while whatever leaves the module has the stored bytes."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from hf_lowbit import backends
from hf_lowbit.backends.gpu import system

DATA_KEY = "weight_packed"


class Repackable(nn.Module):
    """A base of `PackedModule`, whose attributes it uses. The repacked data replaces the stored data."""

    slots: dict[str, Any]
    tied: list[Any]
    run_options: backends.RunOptions
    packed: Callable[..., Any]
    float_dtype: Callable[..., torch.dtype]

    may_repack = False
    """Set for plain linear layers by `prepare_backends`."""

    @property
    def is_repacked(self) -> bool:
        return DATA_KEY in self._parameters and backends.is_repacked(self.packed())

    def _replace_data(self, name: str, data: torch.Tensor) -> None:
        # The parameter stays the same object, for hooks and ties that hold on to it.
        if (parameter := self.packed(name).data) is not data:
            parameter.data = data

    def settle(self) -> None:
        """Readies the back end of each weight where it now is, and gives the weight that back end's layout."""
        for name in self.slots:
            weight = self.packed(name)
            if type(weight.data) is nn.Parameter and not weight.data.is_meta:
                may_repack = self.may_repack and name == "weight" and not self.tied
                with torch.inference_mode(weight.data.is_inference()):
                    adopted = backends.adopt(weight, self.float_dtype(name), self.run_options, may_repack)
                    self._replace_data(name, adopted.data)

    def _resettle(self) -> None:
        name = next(iter(self.slots))
        weight, dtype = self.packed(name), self.float_dtype(name)
        if system.describe(weight.data.device) is None:
            return self._restore()
        try:
            backends.choose(weight.scheme, weight.data.device, dtype, self.run_options.backend)
        except ValueError:
            # Half way through `model.cuda().half()`, say. Should it stay so, the first call raises this again.
            return self._restore()
        self.settle()

    def _restore(self) -> None:
        if self.is_repacked:
            with torch.inference_mode(self.packed().data.is_inference()):
                self._replace_data("weight", backends.stored(self.packed()).data)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if self.is_repacked:
            data = self.packed().data
            if fn(data.new_empty(0)).device != data.device:
                self._restore()
        super()._apply(fn, recurse)
        self._resettle()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.is_repacked:
            # On the CPU, since a GPU that just holds the model has no room for a second one.
            destination[prefix + DATA_KEY] = backends.stored(self.packed(), torch.device("cpu")).data

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if is_replaced := prefix + DATA_KEY in state_dict:
            self._restore()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if is_replaced:
            self._resettle()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.is_repacked:
            data = nn.Parameter(backends.stored(self.packed()).data, requires_grad=False)
            state["_parameters"] = self._parameters | {DATA_KEY: data}
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        recipe: Any = self.__reduce_ex__(4)
        rebuild, arguments, state = recipe
        # A copy stays on the same device, so it can keep the layout.
        state["_parameters"] = self._parameters
        twin = memo[id(self)] = rebuild(*arguments)
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin
