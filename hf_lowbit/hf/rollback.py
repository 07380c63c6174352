"""Puts modules back as they were, if a change to them fails or is interrupted."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn
from transformers import PreTrainedConfig


@contextlib.contextmanager
def restored_on_error(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Copies no tensor, but keeps each one alive until the block ends. It cannot undo a write into a tensor."""
    modules = list(modules)
    configs = [config for module in modules if isinstance(config := vars(module).get("config"), PreTrainedConfig)]
    states = [(owner, type(owner), dict(vars(owner))) for owner in (*modules, *configs)]
    # Tables of parameters and hooks are refilled, not replaced, since the handles of hooks refer to them.
    tables = [
        (table, {key: table[key] for key in table} if isinstance(table, dict) else list(table))
        for _, _, state in states
        for table in state.values()
        if isinstance(table, dict | list | set)
    ]
    parameters = [(p, p.data) for module in modules for p in module.parameters(recurse=False) if p.numel()]
    try:
        yield
    except BaseException:
        for parameter, data in parameters:
            parameter.data = data
        for table, content in tables:
            table.clear()
            table.extend(content) if isinstance(table, list) else table.update(content)
        for owner, own_class, state in states:
            object.__setattr__(owner, "__class__", own_class)
            vars(owner).clear()
            vars(owner).update(state)
        raise
