"""A layer's programs, for as long as the layer stays as it was."""

from collections.abc import Hashable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from hf_lowbit import compat
from hf_lowbit.backends import native
from hf_lowbit.engine.fused.families import recipe_for
from hf_lowbit.engine.fused.program import NoOperation, Program
from hf_lowbit.engine.fused.snapshot import Snapshot


class NotCopied:
    """Holds addresses or a passing state, so a copy or a pickle of its owner gets an empty set in its place."""

    def __reduce__(self) -> Any:
        return set, ()  # which `torch.load` takes at its defaults


def _hooks(module: nn.Module) -> list[Any]:
    return [hook for table in compat.forward_hook_tables(module) for hook in table.values()]


def has_own_hooks(module: nn.Module) -> bool:
    return not all(map(compat.is_capturing_hook, _hooks(module)))


def _obstacle(layer: nn.Module) -> str | None:
    if native.load_error():
        return "the CPU core cannot be loaded"
    if layer.training:
        return "it is in training mode"
    for name, module in layer.named_modules():
        if name and "forward" in vars(module):
            return f"{name} is offloaded, or has a `forward` of its own"
        if name and has_own_hooks(module):
            return f"{name} has a hook"
        if isinstance(module, nn.Dropout) and module.training and module.p:
            return f"{name} is in training mode"
    return None


def implementations(configs: list[PreTrainedConfig]) -> list[str]:
    return [str(compat.attention_implementation(config)) for config in configs]  # as plain text, ours is not "sdpa"


def write_program(layer: Any, width: int, keeps_states: bool) -> Program:
    program, recipe = Program(keeps_states), recipe_for(layer.stock_class)
    assert recipe is not None
    program.finish(recipe(program, layer, program.load(width)))
    return program


class Binding(NotCopied):
    def __init__(self, layer: Any) -> None:
        self.snapshot = Snapshot(layer)
        self.configs = [module.config for module in layer.children() if {"config", "is_causal"} <= vars(module).keys()]
        self._implementations = implementations(self.configs)
        self.obstacle = _obstacle(layer)
        self.is_captured = any(_hooks(module) for module in layer.modules() if module is not layer)
        self.mismatch: str | None = None
        """What the last proof found, for `summary`."""
        self.suits_int8_cache: bool | None = None
        self._code = tuple((type(module), type(module).forward) for module in layer.modules())
        self._programs: dict[tuple[int, bool], tuple[Program, Hashable] | str] = {}

    def is_current(self, layer: nn.Module) -> bool:
        return self.snapshot.is_current(layer) and implementations(self.configs) == self._implementations

    def program(self, layer: Any, width: int, keeps_states: bool = True) -> tuple[Program, Hashable] | str:
        """The program and a key that it shares with those that one proof stands for; or why there is none."""
        if (found := self._programs.get((width, keeps_states))) is None:
            found = self._programs[width, keeps_states] = self.obstacle or self._write(layer, width, keeps_states)
        return found

    def _write(self, layer: Any, width: int, keeps_states: bool) -> tuple[Program, Hashable] | str:
        try:
            program = write_program(layer, width, keeps_states)
        except (NoOperation, AttributeError) as error:
            return str(error)
        self.snapshot.watch(storage() for storage in program.storages)
        steps = tuple((operation.kind, operation.variant, operation.limit) for operation in program.operations)
        return program, hash((self._code, steps, *self._implementations))
