"""Says when a token needs no more than a cheap test for changes to the layers.

Comparing every part of every layer takes a fifth of a small model's token. Within one call of `generate`, or one run
of the engine, only code that the caller hands in could change a setting.
"""

import contextvars
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from hf_lowbit.nn import WeakMethod
from hf_lowbit.pickles import pickled_by_name

_call: contextvars.ContextVar[tuple[object, bool] | None] = contextvars.ContextVar("generate", default=None)
"""The `generate` call that is running, and whether it runs only Transformers' code between two tokens."""


def cheap_state(in_engine: bool) -> object | None:
    """While this stays equal and no part of a layer is freed, the layers are as they were. `None` promises nothing."""
    call, is_stock = _call.get() or (None, in_engine)
    return (call, RemovableHandle.next_id) if is_stock else None  # the id counts the hooks that were ever added


@pickled_by_name
def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    steps = (*(kwargs.get("logits_processor") or ()), *(kwargs.get("stopping_criteria") or ()))
    is_stock = len(args) < 3 and all(type(one).__module__.startswith("transformers.") for one in steps)
    if (loop := kwargs.get("custom_generate")) is not None:
        is_stock = is_stock and getattr(loop, "__module__", "").startswith("hf_lowbit.")
    token = _call.set((object(), is_stock and kwargs.get("prefix_allowed_tokens_fn") is None))
    try:
        return type(model).generate(model, *args, **kwargs)
    finally:
        _call.reset(token)


def attach(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "generate") and "generate" not in vars(module):
            vars(module)["generate"] = WeakMethod(generate, module)


def detach(module: nn.Module) -> None:
    if getattr(vars(module).get("generate"), "function", None) is generate:
        del vars(module)["generate"]
