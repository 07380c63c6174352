"""Has `generate` hand `speculate` the arguments that it gives its own loops, and keeps from a `custom_generate`."""

from typing import Any

from torch import nn

from hf_lowbit import compat
from hf_lowbit.engine.speculative.custom_generate import speculate
from hf_lowbit.nn import WeakMethod
from hf_lowbit.pickles import pickled_by_name


@pickled_by_name
def loop_arguments(model: nn.Module, custom_generate: Any, *rest: Any) -> dict[str, Any]:
    stock = getattr(type(model), compat.LOOP_ARGUMENTS_METHOD)
    if custom_generate is not speculate:
        return stock(model, custom_generate, *rest)
    arguments = stock(model, None, *rest)
    # Under its own name, `generate` would hold it to the rules of Transformers' assisted decoding.
    arguments["draft_model"] = arguments.pop("assistant_model", None)
    return arguments


def attach(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), compat.LOOP_ARGUMENTS_METHOD):
            vars(module)[compat.LOOP_ARGUMENTS_METHOD] = WeakMethod(loop_arguments, module)


def detach(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(compat.LOOP_ARGUMENTS_METHOD, None)
