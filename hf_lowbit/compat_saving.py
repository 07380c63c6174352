"""Private names that saving uses."""

from collections.abc import Callable

from torch import nn


def remove_state_dict_pre_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Without its handle, which a copy or a pickle of the module does not carry along."""
    hooks = module._state_dict_pre_hooks
    for key in [key for key, registered in hooks.items() if registered is hook]:
        del hooks[key]
