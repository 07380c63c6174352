"""Gives one module a method of its own, without the reference cycle that would keep its memory after `del`."""

import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from hf_lowbit.pickles import PickledByName


class _Attributes(dict[str, Any]):
    """A module's `__dict__`, which unlike a plain dict can be referred to weakly."""


class WeakMethod(PickledByName):
    """`functools.partial(function, module)`, to be kept by that very module. Its copies follow the module's.

    In `load().save_pretrained(folder)`, Python lets go of the module before it makes the call. So as the module
    goes, each of its methods takes over its attributes, which then last as long as someone holds that method.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        if not isinstance(vars(module), _Attributes):
            module.__dict__ = _Attributes(vars(module))
        attributes = weakref.ref(vars(module))
        left: dict[str, Any] = {}
        methods: dict[str, Callable[..., Any]] = {}

        def take_over(gone: object) -> None:
            for name, value in (attributes() or {}).items():
                if isinstance(value, WeakMethod):
                    methods[name] = value.function
                else:
                    left[name] = value

        self.function, self._reference = function, weakref.ref(module, take_over)
        self._remains = type(module), left, methods

    @property
    def module(self) -> nn.Module:
        if (module := self._reference()) is None:
            module_class, left, methods = self._remains
            module = object.__new__(module_class)
            vars(module).update(left)
            for name, function in methods.items():
                setattr(module, name, WeakMethod(function, module))
        return module

    @property
    def __signature__(self) -> inspect.Signature:
        """That of the class's method of the same name, since diffusers passes only the options that it finds there."""
        stock = getattr(type(module := self.module), getattr(self.function, "__name__", ""), self.function)
        return inspect.signature(types.MethodType(stock, module))

    @property
    def __self__(self) -> nn.Module:
        return self.module

    @property
    def __func__(self) -> Callable[..., Any]:
        return self.function

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)

    def __getstate__(self) -> tuple[Callable[..., Any], nn.Module]:
        return self.function, self.module

    def __setstate__(self, state: tuple[Callable[..., Any], nn.Module]) -> None:
        WeakMethod.__init__(self, *state)
