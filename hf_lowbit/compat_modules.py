"""The private names of torch and PEFT that packed modules rely on."""

import inspect
from typing import Any, Self

from torch import nn


class Replicated:
    """For a module that has a say in the copies that `DataParallel` makes of it."""

    def adopt(self, replica: Self) -> None:
        """Called before the replica is given its tensors."""
        raise NotImplementedError

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()  # type: ignore[misc]
        self.adopt(replica)
        return replica


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def _is_called_by(package: str, function: str) -> bool:
    """PEFT has no hook for the layers of a quantizer that it does not know, so only the stack tells what it wants."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == function and frame.f_globals["__name__"].startswith(f"{package}."):
            return True
    return False


def peft_copies_module_to_save() -> bool:
    return _is_called_by("peft", "ModulesToSaveWrapper.update")
