"""Keeps pickles apart from where our code lives. See "Pickles" in `docs/format.md`.

A pickle names one thing of ours, `find`, and asks it for each function or class by its bare name. So anything may
move, but what is marked here keeps its name. Pickles of the first release name modules, and those that are gone
answer from the same table.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

FIRST_RELEASE_MODULES = (
    *("scheme", "hf.features", "hf.hub", "hf.modules", "hf.summary", "hf.publishing", "hf.publishing.refusals"),
    *("hf.acceleration", "hf.acceleration.attention", "hf.acceleration.decoder"),
    *("planning.config", "planning.hardware", "planning.record"),
)
_known: dict[str, Any] = {}


def find(name: str) -> Any:
    if name not in _known:
        raise AttributeError(f"this release of hf_lowbit has no {name!r}; a newer one may have written the pickle")
    return _known[name]


class _FunctionByName:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        _known[function.__name__] = functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> Any:
        return find, (self.function.__name__,)


def pickled_by_name(function: Function) -> Function:
    """For a function that a model holds, as a hook or in a `partial`, or that a `__reduce__` returns."""
    return cast(Function, _FunctionByName(function))


@pickled_by_name
def blank_instance(name: str) -> Any:
    return object.__new__(find(name))


class PickledByName:
    """A base for the classes whose instances a model or a result holds."""

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("hf_lowbit."):
            _known[cls.__name__] = cls

    def __reduce_ex__(self, protocol: Any) -> Any:
        if _known.get(name := type(self).__name__) is not type(self):
            return super().__reduce_ex__(protocol)  # a user's subclass
        return blank_instance, (name,), self.__getstate__()


class Scheme(PickledByName):
    """The first release's, whose fields were those of a descriptor."""

    def __new__(cls, *fields: int) -> Any:
        return find("scheme_from_descriptor")(fields)


for _name in FIRST_RELEASE_MODULES:
    _module = sys.modules[f"hf_lowbit.{_name}"] = types.ModuleType(f"hf_lowbit.{_name}")
    vars(_module)["__getattr__"] = find
